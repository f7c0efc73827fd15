"""Reads YAML as plain data, and records the file and line of every key.

Scalars stay text, and the schema gives each its type. That is how `1e-4` becomes a float while the language
code `no` and the folder `007` stay what they are. Parsing accepts the encodings and tabs that editors save,
and bounds the size and depth of the result.
"""

import codecs
import os
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from trainkit.errors import UserError
from trainkit.options import KeyPath, dotted

MAX_VALUES = 200_000
MAX_DEPTH = 32
MAX_FILE_BYTES = 8 * 2**20
MAX_CHARACTERS = 32 * 2**20
"""The limit on all keys and values together, once aliases and variables are expanded."""
_TOO_MANY = f"the recipe has over {MAX_VALUES:,} values; name many files by a folder or a glob"

# UTF-32's little-endian BOM starts with UTF-16's, so it is tried first.
_ENCODINGS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}
_DEFINES_ANCHOR = "defines_anchor"
"""The attribute that marks a node which has an anchor, or holds one that has."""
_NULL_TAG, _MERGE_TAG = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"
_VARIABLE = re.compile(r"\$(\$?)\{([A-Za-z_]\w*)(?::-([^}]*))?\}")

# PyYAML, unlike YAML 1.2 and editors, breaks lines at these. Noncharacters replace them while it parses.
LINE_SEPARATORS, _PLACEHOLDERS = "\x85\u2028\u2029", "\ufdd0\ufdd1\ufdd2"
_HIDE, _RESTORE = str.maketrans(LINE_SEPARATORS, _PLACEHOLDERS), str.maketrans(_PLACEHOLDERS, LINE_SEPARATORS)
_LINE_END = re.compile(r"\r\n?|\n")
_ODD_SPACES = "\xa0\u2002\u2003\u2009\u202f\u3000"
_ODD_AFTER_KEY = re.compile(rf"(?:\A|[\r\n]) *+\w++:([{_ODD_SPACES}])")


class _ParseError(Exception):
    """The text cannot be parsed. The message says why, and how to fix it."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


def _decode(content: bytes) -> str:
    encoding = next((name for marks, name in _ENCODINGS.items() if content.startswith(marks)), "utf-8")
    try:
        return content.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = _line_after(content[: error.start].decode(encoding, errors="replace"))
        problem = f"byte 0x{content[error.start]:02x} is not valid {encoding.upper()}"
        raise _ParseError(line, f"{problem}; save the file as UTF-8") from error


def _parse(text: str) -> yaml.Node | None:
    try:
        _check_size_quickly(text)
        return _Loader(text.translate(_HIDE)).only_document()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        problem = " ".join(part for part in (error.context, error.problem) if part)
        line = mark.line + 1 if mark else 1
        if odd := _ODD_AFTER_KEY.search(text):
            raise _odd_space(_line_after(text[: odd.end()]), odd[1]) from error
        raise _ParseError(line, f"this is not valid YAML ({problem}); {_hint(problem)}") from error
    except yaml.reader.ReaderError as error:
        problem = f"the control character U+{error.character:04X} is not allowed in YAML"
        hint = "remove it, and save the file as UTF-8 text"
        raise _ParseError(_line_after(text[: error.position]), f"{problem}; {hint}") from error


def _check_size_quickly(text: str) -> None:
    """Count values with libyaml, since `_Loader` takes seconds to reach the limit. libyaml parses
    differently, so it is used for nothing else.
    """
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
                raise _ParseError(event.start_mark.line + 1 if event.start_mark else 1, _TOO_MANY)
            if len(is_in_mapping) > MAX_DEPTH:
                return


def _line_after(text: str) -> int:
    return 1 + sum(1 for _ in _LINE_END.finditer(text))


def _odd_space(line: int, space: str) -> _ParseError:
    problem = f"this line has U+{ord(space):04X} for a space, as text copied from a web page does"
    return _ParseError(line, f"{problem}; type an ordinary space")


def _hint(problem: str) -> str:
    if "'\\t'" in problem:
        return "indent with spaces, not tabs"
    if "double-quoted" in problem:
        return "close the quotes, and put a value with backslashes in single ones"
    if "flow" in problem or "alias" in problem:
        return "close each [ and {, and put quotes around a value that starts with * or holds ${...}"
    return "check the indentation, quotes and colons here and on the line above"


class _Loader(yaml.SafeLoader):
    """Enforces the limits while it parses, since nodes take a hundred times the memory of their text."""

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
                raise _ParseError(node.start_mark.line + 1, f"a second YAML document begins here; {hint}")
            found = node
        return found

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        self._values += index is not None or parent is None  # A key has no index.
        if self._values > MAX_VALUES:
            raise _ParseError(self.line + 1, _TOO_MANY)
        if self._depth > MAX_DEPTH:
            hint = "check its brackets and indentation"
            raise _ParseError(self.line + 1, f"the recipe is nested over {MAX_DEPTH} levels deep; {hint}")
        self._depth += 1
        anchors = len(self.anchors)
        node = super().compose_node(parent, index)
        if len(self.anchors) > anchors:
            setattr(node, _DEFINES_ANCHOR, True)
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


@dataclass(frozen=True)
class Origin:
    """A line of a file. With no file, it is the command line, or the dict that `name` says."""

    file: Path | None = None
    line: int = 1
    name: str = "command line"

    def __str__(self) -> str:
        return self.name if self.file is None else f"{self.file}:{self.line}"


@dataclass(frozen=True)
class Problem:
    """A message about one key, with its origin."""

    origin: Origin
    path: KeyPath
    message: str

    def __str__(self) -> str:
        return ": ".join(part for part in (str(self.origin), dotted(self.path), self.message) if part)


@dataclass
class Document:
    """Nested values, the origin of each key, and the problems met while reading them."""

    root: Origin
    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[KeyPath, Origin] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)

    def origin_of(self, path: KeyPath) -> Origin:
        """Where `path` was written or, if it was not, where its section was."""
        while path and path not in self.origins:
            path = path[:-1]
        return self.origins.get(path, self.root)

    def problem(self, path: KeyPath, message: str) -> Problem:
        return Problem(self.origin_of(path), path, message)

    def report(self, path: KeyPath, message: str) -> None:
        self.problems.append(self.problem(path, message))

    def get(self, path: KeyPath) -> Any:
        value: Any = self.values
        for key in path:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def remove(self, path: KeyPath) -> None:
        if isinstance(parent := self.get(path[:-1]), dict):
            parent.pop(path[-1], None)

    def underlay(self, values: dict[str, Any]) -> None:
        """Fill in the keys that are not set."""
        for key, value in values.items():
            current = self.values.get(key, value)
            self.values[key] = (
                _merged(value, current) if isinstance(value, dict) and isinstance(current, dict) else current
            )

    def overlay(self, other: "Document") -> None:
        """Apply `other` on top: mappings merge, other values replace, and null unsets a key."""
        self.values = _merged(self.values, other.values)
        self.origins = {
            path: origin
            for path, origin in self.origins.items()
            if not (path and isinstance(path[-1], int) and path[:-1] in other.origins)
        }
        for path, origin in other.origins.items():
            # An override of one key must not become the origin of its section.
            if origin.file is not None or not isinstance(other.get(path), dict) or path not in self.origins:
                self.origins[path] = origin
        self.problems += other.problems


def _merged(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    merged = dict(under)
    for key, value in over.items():
        if isinstance(value, dict):
            below = merged.get(key)
            merged[key] = _merged(below if isinstance(below, dict) else {}, value)
        else:
            merged[key] = value
    return merged


def read_file(path: Path, known_keys: Collection[str] | None = None) -> Document:
    """Read a YAML file. With `known_keys`, other top-level keys are dropped if they define an anchor."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UserError(f"{path}: cannot read this recipe: {error.strerror}") from error
    if len(content) > MAX_FILE_BYTES:
        raise UserError(f"{path}: is over {MAX_FILE_BYTES >> 20} MiB, too large for a recipe")
    document = Document(Origin(path))
    values = _Reader(document).read(content, (), known_keys)
    if not isinstance(values, dict | None):
        raise UserError(f"{path}:1: a recipe is a mapping of keys to values, such as `seed: 1`")
    document.values = values or {}
    return document


def read_override(override: str) -> Document:
    """Read an override such as `training.train_steps=50`. The value is YAML."""
    document = Document(Origin())
    key, equals, text = override.partition("=")
    path = tuple(key.strip().split("."))
    if not equals or not all(path) or len(path) > MAX_DEPTH:
        document.report(
            (), f"`{override}` is not an override; write key=value, as in training.train_steps=50"
        )
        return document
    reader = _Reader(document)
    # Only collections, quoted text and null are parsed, so that a glob or a `#` in a path needs no quotes.
    is_yaml = text.lstrip().startswith(("[", "{", '"', "'")) or text.strip() in ("", "~", "null")
    value: Any = reader.read(text, path) if is_yaml else reader.substitute(text, path)
    for depth in range(len(path), 0, -1):
        document.origins[path[:depth]] = document.root
        value = {path[depth - 1]: value}
    document.values = value
    return document


def expand_variables(document: Document, text: str, path: KeyPath) -> str | None:
    """Expand `${VAR}` as a file's values are. An unset variable is reported in `document`."""
    return _Reader(document).substitute(text, path)


def escape_variables(text: str) -> str:
    """Escape `${VAR}`, so that reading the text back substitutes nothing."""
    return _VARIABLE.sub(lambda match: match[0] if match[1] else f"${match[0]}", text)


class _Reader:
    """Converts YAML nodes to values, and records their origins and problems in the document."""

    def __init__(self, document: Document) -> None:
        self.document = document
        self._values_read = self._characters_read = 0

    def read(self, content: bytes | str, path: KeyPath, known_keys: Collection[str] | None = None) -> Any:
        try:
            node = _parse(_decode(content) if isinstance(content, bytes) else content)
        except _ParseError as error:
            raise UserError(f"{Origin(self.document.root.file, error.line)}: {error}") from error
        if known_keys is not None and isinstance(node, yaml.MappingNode):
            node.value = [
                (key, value)
                for key, value in node.value
                if str(key.value) in (*known_keys, "<<") or not hasattr(value, _DEFINES_ANCHOR)
            ]
        return None if node is None else self._value(node, path)

    def substitute(self, text: str, path: KeyPath) -> str | None:
        """Expand `${VAR}` and `${VAR:-default}`. A value with an unset variable becomes None."""
        unset = []

        def fill(match: re.Match[str]) -> str:
            escaped, name, default = match.groups()
            if escaped:
                return match[0][1:]
            if default is None and name not in os.environ:
                unset.append(name)
            return self._count_characters(os.environ.get(name) or default or "", path)

        # Past the last brace, the regex would scan from each `${` to the end of the text in vain.
        head, brace, tail = self._count_characters(text, path).rpartition("}")
        filled = _VARIABLE.sub(fill, head + brace) + tail
        for name in dict.fromkeys(unset):
            self.document.report(
                path, f"the variable {name} is not set; set it, or write ${{{name}:-default}}"
            )
        return None if unset else filled

    def _count_characters(self, text: str, path: KeyPath) -> str:
        self._characters_read += len(text)
        if self._characters_read > MAX_CHARACTERS:
            growth = f"the recipe grows past {MAX_CHARACTERS:,} characters"
            raise UserError(f"{self.document.origin_of(path)}: {growth}; check its aliases and variables")
        return text

    def _origin(self, node: yaml.Node) -> Origin:
        return Origin(self.document.root.file, node.start_mark.line + 1)

    def _value(self, node: yaml.Node, path: KeyPath, merges: int = 0) -> Any:
        self._values_read += 1
        if self._values_read > MAX_VALUES or len(path) + merges > MAX_DEPTH:
            limits = f"{MAX_VALUES:,} values or {MAX_DEPTH} levels"
            raise UserError(f"{self._origin(node)}: the recipe grows past {limits}; check its aliases")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path, merges)
        if isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                self.document.origins[(*path, index)] = self._origin(item)
            return [self._value(item, (*path, index), merges) for index, item in enumerate(node.value)]
        return None if node.tag == _NULL_TAG else self.substitute(node.value, path)

    def _mapping(self, node: yaml.MappingNode, path: KeyPath, merges: int) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key_node, value_node in node.value:
            if key_node.tag == _MERGE_TAG:
                values = self._merge_key(value_node, path, merges + 1) | values
        first_lines: dict[str, int] = {}
        for key_node, value_node in node.value:
            if key_node.tag == _MERGE_TAG:
                continue
            origin = self._origin(key_node)
            if not isinstance(key_node, yaml.ScalarNode):
                raise UserError(f"{origin}: a key must be plain text")
            key = self._count_characters(key_node.value, path)
            self.document.origins[(*path, key)] = origin
            if key in first_lines:
                self.document.report(
                    (*path, key), f"is already set on line {first_lines[key]}; keep one of the two"
                )
            first_lines.setdefault(key, origin.line)
            values[key] = self._value(value_node, (*path, key), merges)
            # YAML reads `{dropout:0.1}` as one key with no value, which would merely unset that key.
            if node.flow_style and values[key] is None and ":" in key:
                self.document.report(
                    (*path, key), f"needs a space after the colon, as in `{key.replace(':', ': ', 1)}`"
                )
        return values

    def _merge_key(self, node: yaml.Node, path: KeyPath, merges: int) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for source in reversed(node.value) if isinstance(node, yaml.SequenceNode) else [node]:
            if not isinstance(source, yaml.MappingNode):
                raise UserError(f"{self._origin(source)}: `<<` takes a mapping, or a list of them")
            values |= self._value(source, path, merges)
        return values
