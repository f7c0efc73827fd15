"""Separates a passage's words from its placeholders, URLs, inline tags and line breaks."""

import html
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

import regex

from trainkit.readers.sentences import LETTER

Kind = Literal["placeholder", "open", "close", "wall", "break"]

_FORMAT = r"%(?:\(\w+\)|\d+\$)?[-+#0]*\d*(?:\.\d+)?(?:ll|l|z)?[sdifuxXeEgGcr@](?![a-zA-Z])"
_URL = r"(?:[a-zA-Z][\w+-]*://|www\.|mailto:)(?:[!#-'*-;=?-Z\\^-z~]|\([^\s()]*\))+(?<![.,;:!?'*_~])"
_ATTRIBUTES = r"""(?:\s(?:[^<>"']|"[^"]*"|'[^']*')*?)?"""
_TARGET = r"\](?:\((?:[^()]|\([^()]*\))*\)|\[[^\[\]]*\])?"
_FILE_TYPES = (
    "py|js|ts|json|ya?ml|toml|ini|cfg|txt|md|html?|css|xml|csv|tsv|pdf|png|jpe?g|svg|zip|gz|sh|exe|log"
)
# Six deep at most, so that a run of unclosed ones is given up at once.
_BRACES = r"\{(?:[^{}]++|" * 5 + r"\{[^{}]*+\}" + r")*+\}" * 5
# ICU's MessageFormat: `{count, plural, one {# dog} other {# dogs}}`.
_CHOICE = r"\{\s*\w+\s*,\s*(?:plural|select|selectordinal)\s*,"
_BRANCH = regex.compile(_BRACES)
_TEMPLATE_LOGIC = r"\{%[^{}]*%\}|\{\{~?\s*(?:[#/^]|else\b|(?:if|range|with) |end\b)[^{}]*\}\}|<%(?!=)[^%]*%>"
_BLOCK_TAGS = (
    "html|head|body|title|meta|link|p|div|section|article|header|footer|nav|main|aside|h[1-6]|ul|ol|li|dl|dt"
    "|dd|table|thead|tbody|tfoot|tr|td|th|caption|blockquote|figure|figcaption|details|summary|option|br|hr"
    "|form|fieldset|legend|label|button|select|optgroup|textarea|menu|dialog|address|string|item"
)
_KEPT = "|".join(
    (
        r"(?P<ticks>`+)(?!`).+?(?<!`)(?P=ticks)(?!`)",
        rf"<(?P<raw>code|kbd|samp|tt|script|style|pre){_ATTRIBUTES}>.*?</(?P=raw)>",
        r"""<(?P<exempt>\w+)\s[^<>]*(?:translate=["']?no\b|\bnotranslate\b)[^<>]*>"""
        r"(?P<within>(?:(?!</?(?P=exempt)\b).|<(?P=exempt)\b(?&within)</(?P=exempt)>)*+)</(?P=exempt)>",
        r"<!--.*?-->|<[!?][^<>]*>|<[\w.+-]+[:@][^\s<>]+>",
        rf"<(?:img|input|wbr){_ATTRIBUTES}>|<[\w:-]+{_ATTRIBUTES}/>",
        _URL,
        r"(?<![\w.+-])[\w.+-]+@[\w-]+(?:\.[\w-]+)+",
        rf"(?!{_CHOICE}|{_TEMPLATE_LOGIC})[$%#]?{_BRACES}",
        rf"(?<![^\s(])(?:[~.]*/\w[\w./-]*(?<!\.)|[\w./-]+\.(?:{_FILE_TYPES})\b|v?\d+(?:\.\d+){{2}}(?![\d.]*\d))",
        r"(?<![^\s(])(?:--[a-z][\w-]*|@\w+|#\d+|:[a-z_]+:?(?![\w)]))",
        _FORMAT,
        r"(?<!\d)%(?:\d(?!\w)|[sd])|%%|\$[A-Z_][A-Z_\d]+\b",
        r"\$\$.+?\$\$|\$(?=[^$\s]*[\\^_])[^$]+(?<!\s)\$(?!\d)",
        r"\[\^[^\]]+\]|\[\d+\](?![(\[])|\\[^\w\s]|&(?:amp|lt|gt|nbsp);",
        r"(?<!\w)[A-Za-z][A-Za-z\d]*(?:_[A-Za-z\d]+)+(?!\w)",
        r"[\p{Co}\p{Extended_Pictographic}\p{Regional_Indicator}\p{Emoji_Modifier}\ufe0f]",
    )
)
_MARKUP = regex.compile(
    rf"(?s)(?=(?P<choice>{_CHOICE})){_BRACES}"
    rf"|(?P<wall></?(?i:{_BLOCK_TAGS})(?![^<>]*(?:translate=.?no|notranslate)){_ATTRIBUTES}/?>"
    rf"|{_TEMPLATE_LOGIC}|\t+|(?:\\[nrt])+|\\$| #+ *$)"
    r"|(?P<break>[ \t]*\n[ \t>]*)"
    # With the quotes or brackets around it, and any others that only a sign parts from it: `(%d/%d)`.
    rf"|(?P<placeholder>(?P<run>(?P<one>{_KEPT})(?:[ /:+–\u200d-]?(?&one))*)"
    r"""|\((?&run)\)|["“'](?&run)["”'])"""
    rf"|<(?P<opens>[A-Za-z\d][\w:-]*){_ATTRIBUTES}>|</(?P<closes>[\w:-]+)\s*>"
    rf"|(?P<link>!?\[)|(?P<target>{_TARGET})"
    r"|(?P<emphasis>\*+|~~|(?<![^\W_])_+|_+(?!\w))"
    r"|(?P<bar>\|)|(?P<entity>&#?\w+;)"
)
_IN_TURN = regex.compile(r"%(?!\(|\d+\$|\d(?!\w))[^%\s]|\{(?:[:!][^{}]*)?\}")
_NUMERIC = regex.compile(r"#|%\S*[difu]|[$%]?\{+ ?(?:n|num\w*|\w*count|total|amount)(?::.*)? ?\}+")

# What each stands as while sentences are looked for.
_SHADOWS: dict[Kind, str] = {"placeholder": "¤", "open": "(", "close": ")", "wall": "\n", "break": " "}


@dataclass(frozen=True)
class Mark:
    """Text that no model sees. A `wall` ends a sentence, and a `break` is a line break within one.

    An `open` and its `close` have the same `name`.
    """

    kind: Kind
    text: str
    name: str = ""

    @property
    def is_filled_in_turn(self) -> bool:
        """Whether a program gives it its value by its place among the others, as with `%s` and `{}`."""
        return self.kind == "placeholder" and self.text[0] not in "`<" and bool(_IN_TURN.search(self.text))

    @property
    def is_number(self) -> bool:
        return bool(_NUMERIC.fullmatch(self.text))


Item = str | Mark
"""A character of the words, or a mark."""


def parse(text: str, labels: Collection[str] = (), *, is_table_row: bool = False) -> list[Item]:
    """`labels` are those of the document's link definitions."""
    items: list[Item] = []
    opened: list[tuple[int, Mark]] = []
    done = 0
    for found in _MARKUP.finditer(text):
        items += text[done : found.start()]
        done, mark = found.end(), _mark_of(found, [each.name for _, each in opened], is_table_row)
        if not isinstance(mark, Mark):
            items += mark
            continue
        if mark.kind == "open":
            opened.append((len(items), mark))
        elif mark.kind == "close":
            # What was opened since is no tag: an asterisk for a footnote, or `<name>`.
            while opened and any(each.name == mark.name for _, each in opened):
                at, last = opened.pop()
                if last.name != mark.name:
                    items[at] = replace(last, kind="placeholder")
                    continue
                # A link that its own words name must now have that name written out.
                label = spelled(items[at + 1 :])
                if mark.text == "][]" or (mark.text == "]" and link_label(label) in labels):
                    mark = replace(mark, text=f"][{label}]")
                if not has_letter(items[at:]) and not any(_is(each, "wall") for each in items[at:]):
                    mark, items[at:] = Mark("placeholder", spelled([*items[at:], mark])), []
                break
            else:
                mark = replace(mark, kind="placeholder")
        items.append(mark)
    for at, last in opened:
        items[at] = replace(last, kind="placeholder")
    return list(_with_siblings_apart([*items, *text[done:]]))


def ends_within_choice(text: str) -> bool:
    """Whether an ICU `plural` or `select` has begun, or may have, and is not closed yet."""
    opened: list[int] = []
    for brace in regex.finditer("[{}]", text):
        opened = [*opened, brace.start()] if brace[0] == "{" else opened[:-1]
    return any(regex.match(_CHOICE, text, pos=each, partial=True) for each in opened)


def has_choice(text: str) -> bool:
    return bool(regex.search(rf"(?={_CHOICE}){_BRACES}", text))


def link_label(text: str) -> str:
    return " ".join(text.casefold().split())


def _with_siblings_apart(items: list[Item]) -> Iterator[Item]:
    """Elements with no words beside them, such as a menu's links, are a sentence each."""
    # For each open element: where its children open, and its own characters.
    runs: list[tuple[list[int], list[str]]] = [([], [])]
    walls: set[int] = set()

    def finish() -> None:
        children, own = runs.pop()
        if not any(map(LETTER.match, own)):
            for child in children[1:]:
                end = next(at for at in range(child, 0, -1) if _is(items[at - 1], "close"))
                walls.update((end, child))

    for at, item in enumerate(items):
        if isinstance(item, str):
            runs[-1][1].append(item)
        elif item.kind == "open":
            runs[-1][0].append(at)
            runs.append(([], []))
            if isinstance(last := items[at - 1], Mark) and (last.kind, last.name) == ("close", item.name):
                walls.add(at)
        elif item.kind in ("close", "wall"):
            finish()
            runs += [([], [])] * (item.kind == "wall")
    finish()
    for at, item in enumerate(items):
        yield from [Mark("wall", ""), item] if at and at in walls else [item]


def _branches(choice: str) -> Iterator[Item]:
    """Each is a sentence of its own, in which `#` is the number."""
    done = 0
    for branch in _BRANCH.finditer(choice, 1):
        yield Mark("wall", choice[done : branch.start() + 1])
        yield from (Mark("placeholder", "#") if each == "#" else each for each in parse(branch[0][1:-1]))
        done = branch.end() - 1
    yield Mark("wall", choice[done:])


def _mark_of(found: regex.Match[str], opened: list[str], is_table_row: bool) -> Mark | Iterable[Item]:
    """A mark, or the words that it turns out to be."""
    text = found[0]
    if found["choice"]:
        return _branches(text)
    kinds: tuple[Kind, ...] = ("wall", "break", "placeholder")
    if kind := next((each for each in kinds if found[each]), None):
        return Mark(kind, text)
    if found["entity"]:
        return html.unescape(text)
    if found["bar"]:
        return Mark("wall", text) if is_table_row else text
    if found["emphasis"]:
        before, after = found.string[: found.start()][-1:].strip(), found.string[found.end() :][:1].strip()
        if before and text in opened:
            return Mark("close", text, text)
        return Mark("open", text, text) if before or after else text
    if found["opens"] or found["link"]:
        return Mark("open", text, found["opens"] or "[")
    return Mark("close", text, found["closes"] or "[")


def _is(item: Item, kind: Kind) -> bool:
    return isinstance(item, Mark) and item.kind == kind


def has_letter(items: list[Item]) -> bool:
    return any(isinstance(each, str) and LETTER.match(each) for each in items)


def spelled(items: list[Item]) -> str:
    return "".join(each if isinstance(each, str) else each.text for each in items)


def shadow(items: list[Item]) -> str:
    """One character for each item, in which sentences end where the items' do."""
    characters = [each if isinstance(each, str) else _SHADOWS[each.kind] for each in items]
    for at, item in enumerate(items):
        # A footnote's mark belongs to the sentence whose full stop it follows.
        if at and _is(item, "placeholder") and characters[at - 1] in ".!?)":
            characters[at] = ")"
    return "".join(characters)
