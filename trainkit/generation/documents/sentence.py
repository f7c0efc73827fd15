"""A sentence, as the wordings that a model is given, and the choice among their translations.

A model translates best with a word where a placeholder stood, and fits its grammar to a term that it has
copied. Not every model copies, so a sentence is also sent without such help. Whatever its translation then
lacks is put in by word alignment.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

from trainkit.generation.documents.glossary import Glossary, Term, occurrences
from trainkit.generation.documents.markup import Item, Mark, has_letter, parse, shadow, spelled
from trainkit.generation.documents.passages import Passage
from trainkit.readers.sentences import Span, fitting, is_unspaced, sentence_spans, trimmed
from trainkit.readers.words import NEWLINE

_FIRST_NUMBER = 27


@dataclass(frozen=True)
class Placed:
    """A mark, and the characters of a wording at which it stood. Only a stand-in word takes up any.

    `before` and `after` are the spaces that went with it.
    """

    mark: Mark
    span: Span
    before: str = ""
    after: str = ""

    @property
    def has_stand_in(self) -> bool:
        return self.span[0] < self.span[1]


@dataclass(frozen=True)
class Wording:
    """What a model is given. With `shows_terms`, each term stands there in the target's language."""

    text: str
    marks: Sequence[Placed] = ()
    terms: Sequence[Term] = ()
    shows_terms: bool = False

    def stand_ins_in(self, translation: str) -> dict[Placed, Span] | None:
        """Where the translation has each stand-in, unless it has lost or repeated one."""
        spans = {}
        for each in (each for each in self.marks if each.has_stand_in):
            word = self.text[slice(*each.span)]
            found = list(re.finditer(rf"(?<![A-Za-z\d]){word}(?![A-Za-z\d])", translation))
            if len(found) != 1:
                return None
            spans[each] = found[0].span()
        return spans

    def missing_terms(self, translation: str) -> set[str]:
        wanted = Counter(each.target for each in self.terms)
        return {target for target, times in wanted.items() if len(occurrences(target, translation)) < times}

    def with_terms_shown(self) -> "Wording":
        def moved(place: int) -> int:
            shift = 0
            for (start, end), target in self.terms:
                if start < place:
                    shift += len(target) - (min(place, end) - start)
            return place + shift

        text = self.text
        for (start, end), target in reversed(self.terms):
            text = text[:start] + target + text[end:]
        marks = [replace(each, span=(moved(each.span[0]), moved(each.span[1]))) for each in self.marks]
        terms = [Term((moved(start), moved(end)), target) for (start, end), target in self.terms]
        return Wording(text, marks, terms, shows_terms=True)


@dataclass(frozen=True)
class Sentence:
    """`wordings` are in order of preference, and `start` is its place in its line.

    `original` is how a document has it. `is_cut` says that it ends early, to fit the model's context.
    """

    wordings: list[Wording]
    start: int = 0
    original: str | None = None
    is_cut: bool = field(default=False, kw_only=True)

    @property
    def plainest(self) -> int:
        """The wording that has only the sentence's own words."""
        return max(index for index, each in enumerate(self.wordings) if not each.shows_terms)

    def choose(self, translations: Sequence[str]) -> int:
        """The wording whose translation needs the least repair."""
        usable = [
            (bool(missing), index)
            for index, (each, text) in enumerate(zip(self.wordings, translations, strict=True))
            if each.stand_ins_in(text) is not None
            and not ((missing := each.missing_terms(text)) and each.shows_terms)
        ]
        has_stand_ins = [any(mark.has_stand_in for mark in each.marks) for each in self.wordings]
        return min(usable, key=lambda each: (not has_stand_ins[each[1]], each))[1]


def sentences_of(
    line: str | Passage, glossary: Glossary | None, fits: Callable[[str], bool], *, splits: bool
) -> list[str | Sentence]:
    """The sentences, and the text around them that is kept. One space between two is left out.

    Unless it `splits`, it does so only where a model's context is too short.
    """
    is_document = isinstance(line, Passage)
    items: list[Item]
    if isinstance(line, Passage):
        kept, items = (
            line.text[: line.start],
            parse(line.text[line.start :], line.labels, is_table_row=line.is_table_row),
        )
        text = shadow(items)
        wholes = [span for cell in re.finditer(".+", text) for span in trimmed(text, *cell.span())]
    else:
        kept, text = "", line.replace("\n", NEWLINE)
        items, wholes = list(text), trimmed(text, 0, len(text))

    def wordings(span: Span) -> list[Wording]:
        return list(_wordings(items[slice(*span)], glossary))

    def span_fits(span: Span) -> bool:
        return all(fits(each.text) for each in wordings(span))

    parts: list[str | Sentence] = [kept]
    done = 0
    for first, last in wholes:
        is_split = splits or not span_fits((first, last))
        spans = sentence_spans(text[first:last]) if is_split else [(0, last - first)]
        for whole in ((first + start, first + end) for start, end in spans):
            for start, end in fitting(text, whole, span_fits):
                if is_document and not has_letter(items[start:end]):
                    continue
                gap = (
                    spelled(items[done:start]) if is_document else NEWLINE * text.count(NEWLINE, done, start)
                )
                parts += [] if done and gap in ("", " ") else [gap]
                original, done = spelled(items[start:end]) if is_document else None, end
                is_cut = end < (whole[1] if splits else last)
                parts.append(Sentence(wordings((start, end)), start, original, is_cut=is_cut))
    return [*parts, spelled(items[done:]) if is_document else NEWLINE * text.count(NEWLINE, done)]


def _wordings(items: list[Item], glossary: Glossary | None) -> Iterator[Wording]:
    helped, bare = (_worded(items, uses_stand_ins=each) for each in (True, False))
    if glossary:
        helped, bare = (replace(each, terms=glossary.terms_in(each.text)) for each in (helped, bare))
    yield helped
    if helped.terms and (shown := helped.with_terms_shown()).text != helped.text:
        yield shown
    if bare.text != helped.text:
        yield bare


def _worded(items: list[Item], *, uses_stand_ins: bool) -> Wording:
    if all(isinstance(each, str) for each in items):
        return Wording(spelled(items))
    plain = "".join(each for each in items if isinstance(each, str))
    names = (f"X{each}" for each in count(1) if f"X{each}" not in plain)
    numbers = (str(each) for each in count(_FIRST_NUMBER) if str(each) not in plain)
    # Tags take up no room, so a mark's neighbours are found without them.
    visible = [
        "" if isinstance(item, Mark) and item.kind in ("open", "close") else character
        for item, character in zip(items, shadow(items), strict=True)
    ]
    text, marks, skips_space = "", [], False
    for at, item in enumerate(items):
        if isinstance(item, str):
            text += "" if skips_space and item == " " else item
            skips_space = False
            continue
        before, after = (
            next(filter(None, reversed(visible[:at])), ""),
            next(filter(None, visible[at + 1 :]), ""),
        )
        place = len(text)
        if item.kind != "placeholder":
            marks.append(Placed(item, (place, place)))
            text += " " * (item.kind == "break" and not (skips_space or is_unspaced(before or " ")))
        elif uses_stand_ins and _is_word(item, before, after):
            text += next(numbers if item.is_number else names)
            marks.append(Placed(item, (place, len(text))))
        else:
            # One of its two spaces goes with it.
            if before == " " and not (after == " " or after.isalnum()):
                text = text.removesuffix(" ")
            skips_space = text.endswith(" ") or not text
            marks.append(Placed(item, (len(text), len(text)), " " * (before == " "), " " * (after == " ")))
    return Wording(text, marks)


def _is_word(placeholder: Mark, before: str, after: str) -> bool:
    """Unlike an emoji, a footnote's mark or a word's ending."""
    is_attached = any(each.isalnum() and not is_unspaced(each) for each in (before, after))
    is_sign = placeholder.text[0] in "&\\" or placeholder.text.startswith(("[^", "<!"))
    return not (is_attached or is_sign) and bool(re.search(r"[\w{#]", placeholder.text))
