"""Parses a recipe's YAML into nodes, as people save it and within bounds."""

import codecs
import re
from contextlib import suppress
from typing import Any

import yaml

MAX_VALUES = 200_000
MAX_DEPTH = 32
_TOO_MANY = f"the recipe has over {MAX_VALUES:,} values; name many files by a folder or a glob"

# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_ENCODINGS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}
# To PyYAML, unlike YAML 1.2 and editors, these end a line. Noncharacters stand in for them while it parses.
DEFINES_ANCHOR = "defines_anchor"
"""The attribute of a node that has an anchor, or holds one that has."""

LINE_SEPARATORS, _STAND_INS = "\x85\u2028\u2029", "\ufdd0\ufdd1\ufdd2"
_HIDE, _RESTORE = str.maketrans(LINE_SEPARATORS, _STAND_INS), str.maketrans(_STAND_INS, LINE_SEPARATORS)
_LINE_END = re.compile(r"\r\n?|\n")
_ODD_SPACES = "\xa0\u2002\u2003\u2009\u202f\u3000"
_ODD_AFTER_KEY = re.compile(rf"(?:\A|[\r\n]) *+\w++:([{_ODD_SPACES}])")


class Unreadable(Exception):
    """The text gives no nodes. The message says why, and how to mend it."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


def decode(content: bytes) -> str:
    encoding = next((name for marks, name in _ENCODINGS.items() if content.startswith(marks)), "utf-8")
    try:
        return content.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = _line_after(content[: error.start].decode(encoding, errors="replace"))
        fault = f"byte 0x{content[error.start]:02x} is not valid {encoding.upper()}"
        raise Unreadable(line, f"{fault}; save the file as UTF-8") from error


def parse(text: str) -> yaml.Node | None:
    try:
        _count_quickly(text)
        return _Loader(text.translate(_HIDE)).only_document()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        problem = " ".join(part for part in (error.context, error.problem) if part)
        line = mark.line + 1 if mark else 1
        if odd := _ODD_AFTER_KEY.search(text):
            raise _odd_space(_line_after(text[: odd.end()]), odd[1]) from error
        raise Unreadable(line, f"this is not valid YAML ({problem}); {_hint(problem)}") from error
    except yaml.reader.ReaderError as error:
        fault = f"the control character U+{error.character:04X} cannot stand in YAML"
        hint = "remove it, and save the file as UTF-8 text"
        raise Unreadable(_line_after(text[: error.position]), f"{fault}; {hint}") from error


def _count_quickly(text: str) -> None:
    """`_Loader` takes seconds to reach the limit, and libyaml a moment. It differs, so it only counts."""
    if len(text) < MAX_VALUES or not yaml.__with_libyaml__:
        return
    values, is_in_mapping = 0.0, [False]
    with suppress(yaml.YAMLError, UnicodeEncodeError):
        for event in yaml.parse(text, Loader=yaml.CSafeLoader):
            if isinstance(event, yaml.NodeEvent):
                values += 0.5 if is_in_mapping[-1] else 1  # A key and its value are one.
            if isinstance(event, yaml.CollectionStartEvent):
                is_in_mapping.append(isinstance(event, yaml.MappingStartEvent))
            elif isinstance(event, yaml.CollectionEndEvent):
                is_in_mapping.pop()
            if values > MAX_VALUES:
                raise Unreadable(event.start_mark.line + 1 if event.start_mark else 1, _TOO_MANY)
            if len(is_in_mapping) > MAX_DEPTH:
                return


def _line_after(text: str) -> int:
    return 1 + sum(1 for _ in _LINE_END.finditer(text))


def _odd_space(line: int, space: str) -> Unreadable:
    fault = f"this line has U+{ord(space):04X} for a space, as text copied from a web page does"
    return Unreadable(line, f"{fault}; type an ordinary space")


def _hint(problem: str) -> str:
    if "'\\t'" in problem:
        return "indent with spaces, not tabs"
    if "double-quoted" in problem:
        return "close the quotes, and put a value with backslashes in single ones"
    if "flow" in problem or "alias" in problem:
        return "close each [ and {, and put quotes around a value that starts with * or holds ${...}"
    return "check the indentation, quotes and colons here and on the line above"


class _Loader(yaml.SafeLoader):
    """Counts as it goes, since nodes take a hundred times the memory of their text."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._values = self._depth = 0

    def only_document(self) -> yaml.Node | None:
        """A stray `---` leaves an empty document, which does not count."""
        found = None
        while self.check_node():
            node = self.get_node()
            if node is None or (node.value == "" and node.tag.endswith(":null")):
                continue
            if found:
                hint = "remove the `---` above, or make it two files and use `extends`"
                raise Unreadable(node.start_mark.line + 1, f"a second YAML document begins here; {hint}")
            found = node
        return found

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        self._values += index is not None or parent is None  # A key has no index.
        if self._values > MAX_VALUES:
            raise Unreadable(self.line + 1, _TOO_MANY)
        if self._depth > MAX_DEPTH:
            hint = "check its brackets and indentation"
            raise Unreadable(self.line + 1, f"the recipe is nested over {MAX_DEPTH} levels deep; {hint}")
        self._depth += 1
        anchors = len(self.anchors)
        node = super().compose_node(parent, index)
        if len(self.anchors) > anchors:
            setattr(node, DEFINES_ANCHOR, True)
        self._depth -= 1
        return node

    def compose_scalar_node(self, anchor: Any) -> yaml.ScalarNode:
        node = super().compose_scalar_node(anchor)
        node.value = node.value.translate(_RESTORE)
        return node

    def scan_to_next_token(self) -> None:
        """YAML allows a tab anywhere but in indentation. PyYAML allows none."""
        super().scan_to_next_token()
        while self.peek() == "\t":
            blanks = 1
            while self.peek(blanks) in " \t":
                blanks += 1
            if self._is_in_indentation() and self.peek(blanks) not in "#\r\n\0":
                return
            self.forward(blanks)
            super().scan_to_next_token()
        if self.peek() in _ODD_SPACES and self._is_in_indentation():
            raise _odd_space(self.line + 1, self.peek())

    def _is_in_indentation(self) -> bool:
        return not self.flow_level and not self.buffer[self.pointer - self.column : self.pointer].strip(" ")
