"""The block structure of plain text, Markdown and HTML: which lines belong together, and which are code."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from unicodedata import east_asian_width

import regex

from trainkit.generation.documents.markup import (
    Mark,
    ends_within_choice,
    has_choice,
    has_letter,
    link_label,
    parse,
)
from trainkit.readers.sentences import LETTER

_PREFIX = regex.compile(
    r"[\s>\ufeff]*(?P<marks>(?:(?:[-*+•◦▪‣–]|\d{1,9}(?:\.\d+)*[.)]|\(?(?:[a-z]|[ivx]+|\d+)\)|[a-z]\.(?=\s+\p{Lu})"
    r"|\[[ xX]\]|\[\^[^\]]+\]:|\[![A-Z]+\]|(?P<heading>#{1,6}))(?:[\s>]+|$))*)"
)
_FENCE = re.compile(r"(`{3,})[^`]*$|(~{3,})|(\$\$)\s*$")
_RAW_HTML = re.compile(r"<(script|style|pre)\b|<!--", re.IGNORECASE)
_FRONT_MATTER_KEY = re.compile(r"[\w-]+ ?[:=]")
_LINK_DEFINITION = re.compile(r"""\[([^\]]+)\]:\s*\S+(\s+["'(].*)?\s*$""")
_DIRECTIVE = re.compile(r":::|(!!!|\?\?\?\+?) \w")
_TABLE_RULE = re.compile(r"[\s>]*(?=.*\|)(?=.*-)[-:|\s]+$")
_CODE_SIGN = re.compile(
    r"\w\(|\s=\s|\w=|^\s*(\$|import|from \S+ import|def|pip|sudo|git|cd) |[{}]\s*;?$| --\w"
)
_ENDS_SENTENCE = regex.compile(r"[.!?…:।؟。！？](?:[\"'”’»)\]*_」』）]|</\w+>|\]\([^)]*\))*\s*$")
# No editor wraps lines that are narrower than this.
_WRAPPED_WIDTH = 55
# A line is full if the next word would take it beyond this share of its paragraph's widest.
_FULL_SHARE = 0.9
_CODE_INDENT = 4
# A file of one string a line has no blank line, and must not be held whole.
_MOST_LINES, _MOST_CHOICE_LINES = 1000, 200
_LINES_FOR_LABELS = 100_000


@dataclass(frozen=True)
class Passage:
    """One line, or several over which a sentence is wrapped. The `text` before `start` stays as it is.

    `labels` are those of the document's link definitions.
    """

    text: str
    start: int
    is_table_row: bool = False
    labels: tuple[str, ...] = ()

    @property
    def lines(self) -> int:
        return self.text.count("\n") + 1


def passages(lines: Iterable[str]) -> Iterator[Passage]:
    """Every line is in one passage, in order."""
    first = list(islice(lines := iter(lines), _LINES_FOR_LABELS))
    definitions = filter(None, (_LINK_DEFINITION.match(each.lstrip()) for each in first))
    labels = tuple(link_label(each[1]) for each in definitions)
    return (
        replace(each, labels=labels) if "]" in each.text else each for each in _passages(chain(first, lines))
    )


def _passages(lines: Iterable[str]) -> Iterator[Passage]:
    paragraph: list[str] = []
    in_list = False
    for line, is_prose in _with_choices_whole(_classified(lines)):
        is_choice = is_prose and "\n" in line
        if paragraph and (is_choice or not is_prose or len(paragraph) == _MOST_LINES):
            # An indented paragraph goes on with the list above it.
            is_indented = min(map(_indent, paragraph)) >= _CODE_INDENT
            if is_indented and not in_list and _looks_like_code(paragraph):
                yield from (Passage(each, len(each)) for each in paragraph)
            else:
                yield from _wrapped(paragraph)
                has_items = any(each["marks"] and not each["heading"] for each in map(_prefix, paragraph))
                in_list = has_items or (in_list and _indent(paragraph[0]) > 0)
            paragraph = []
        if is_choice:
            yield Passage(line, _prefix(line).end())
        elif is_prose:
            paragraph.append(line)
        elif line is not _END:
            yield Passage(line, len(line))


def _looks_like_code(paragraph: list[str]) -> bool:
    """Plain text may be indented too, but it has a list mark, a capital or a full stop."""
    letter = LETTER.search(paragraph[0])
    is_prose = _prefix(paragraph[0])["marks"] or any(map(_ENDS_SENTENCE.search, paragraph))
    return any(map(_CODE_SIGN.search, paragraph)) or bool(letter and letter[0].islower() and not is_prose)


_END = "\n"


def _classified(lines: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """Each line, and whether it may be prose. `_END` follows the last."""
    closing: re.Pattern[str] | None = None
    first = ""
    for number, line in enumerate(lines):
        body, first = line[_prefix(line).end() :], first if number else line.strip().lstrip("\ufeff")
        if closing:
            closing = None if closing.search(line) else closing
        elif number == 1 and first in ("---", "+++") and _FRONT_MATTER_KEY.match(line):
            closing = re.compile(rf"^({re.escape(first)}|\.\.\.)\s*$")
        elif fence := _FENCE.match(body):
            mark = fence[1] or fence[2] or fence[3]
            closing = re.compile(rf"^[\s>]*{re.escape(mark)}+\s*$")
        elif (raw := _RAW_HTML.match(body)) and (end := f"</{raw[1]}>" if raw[1] else "-->") not in body:
            closing = re.compile(end, re.IGNORECASE)
        else:
            yield line, bool(body.strip()) and not (_LINK_DEFINITION.match(body) or _DIRECTIVE.match(body))
            continue
        yield line, False
    yield _END, False


def _with_choices_whole(lines: Iterator[tuple[str, bool]]) -> Iterator[tuple[str, bool]]:
    """Joins the lines of an ICU `plural` or `select`, whose keywords would pass for words."""
    ahead = deque[tuple[str, bool]]()
    while first := ahead.popleft() if ahead else next(lines, None):
        text, taken = first[0], 0
        while first[1] and "{" in text and taken < _MOST_CHOICE_LINES and ends_within_choice(text):
            ahead.extend([next(lines)] if taken == len(ahead) else [])
            if ahead[taken][0] is _END:
                break
            text, taken = f"{text}\n{ahead[taken][0]}", taken + 1
        if taken and has_choice(text) and not ends_within_choice(text):
            first, ahead = (text, True), deque(islice(ahead, taken, None))
        yield first


def _wrapped(paragraph: list[str]) -> Iterator[Passage]:
    prefixes = list(map(_prefix, paragraph))
    is_table = any(map(_TABLE_RULE.match, paragraph))
    bodies = [line[prefix.end() :] for line, prefix in zip(paragraph, prefixes, strict=True)]
    is_row = [body.startswith("|") or (is_table and "|" in body) for body in bodies]
    could_join = [
        not (is_row[at] or is_row[at + 1] or prefixes[at]["heading"] or prefixes[at + 1]["marks"])
        for at in range(len(paragraph) - 1)
    ]
    goes_on = _going_on(paragraph, [each.end() for each in prefixes], could_join)
    first = 0
    for at in (each for each in range(len(paragraph)) if not goes_on[each]):
        yield Passage("\n".join(paragraph[first : at + 1]), prefixes[first].end(), is_row[first])
        first = at + 1


def _going_on(lines: list[str], starts: list[int], could_join: list[bool]) -> list[bool]:
    """Whether each line's sentence goes on in the next. The words of a line begin at its `start`.

    Joining two strings of a list would move text between them, so it takes a clear sign: a hanging indent, or
    a sentence that ends later together with a lower-case word or lines that an editor has filled.
    """
    bodies = [line[start:] for line, start in zip(lines, starts, strict=True)]
    widths = [sum(1 + (east_asian_width(each) in "WF") for each in line) for line in lines]
    limit, is_lower = _FULL_SHARE * max(widths), {}
    is_full: dict[int, bool] = {}  # Of each line that may end within a sentence.
    for at in (each for each, could in enumerate(could_join) if could):
        ours, theirs = parse(bodies[at]), parse(bodies[at + 1])
        are_apart = any(isinstance(each, Mark) and each.kind == "wall" for each in (*ours[-1:], *theirs[:1]))
        are_apart |= bool(re.match(r">\s*<", bodies[at].rstrip()[-1:] + bodies[at + 1][:1]))
        if are_apart or not has_letter(ours) or not bodies[at + 1].strip("=- ") or lines[at].endswith("  "):
            continue
        first = next((each for each in theirs if not (isinstance(each, Mark) and each.kind == "open")), "")
        is_lower[at] = isinstance(first, str) and first.islower()
        if is_lower[at] or not _ENDS_SENTENCE.search(lines[at]):
            word = bodies[at + 1].split()[0]
            is_full[at] = widths[at] >= _WRAPPED_WIDTH and widths[at] + 1 + len(word) > limit
    is_filled = all(is_full[at] or is_lower[at] for at in is_full)
    goes_on, ends = [False] * len(lines), [bool(_ENDS_SENTENCE.search(each)) for each in lines]
    for at in reversed(is_full):
        hangs = starts[at] == starts[at + 1] and bool(_prefix(lines[at])["marks"])
        goes_on[at] = (hangs and is_lower[at]) or (ends[at + 1] and (hangs or is_lower[at] or is_filled))
        ends[at] |= goes_on[at] and ends[at + 1]
    return goes_on


def _prefix(line: str) -> regex.Match[str]:
    """Indentation, and the marks of quotes, lists, headings and footnotes."""
    found = _PREFIX.match(line)
    assert found
    return found


def _indent(line: str) -> int:
    return len(spaced := line.expandtabs(_CODE_INDENT)) - len(spaced.lstrip())
