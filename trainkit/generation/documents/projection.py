"""Puts a sentence's terms, placeholders, tags and line breaks into its translation, by word alignment."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import regex
from numpy.typing import NDArray

from trainkit.generation.alignment import Translation
from trainkit.generation.documents.glossary import Term, capitalized, occurrences
from trainkit.generation.documents.sentence import Placed, Sentence, Wording
from trainkit.readers.sentences import Span, is_unspaced
from trainkit.readers.words import NEWLINE

_UNTRANSLATED = "the model wrote no word for a sentence, which is left as it was"
_REORDERED = "placeholders such as %s keep their order, which the translation would change; number them"

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}]"
_WORD = regex.compile(
    rf"(?V1)<unk>|{_UNSPACED}|[\w--{_UNSPACED}]+(?:(?:['’-]|(?<=\d)[.,:])[\w--{_UNSPACED}]+)*"
)
# In nats. A smaller drop is noise, and the words' relative positions then decide.
_NOISE, _DIAGONAL = 0.5, 0.3
# A token that depends this much on another source word translates that word.
_CLEAR_DROP = 2.0
# How much it counts that a word depends on nothing else. Unlike a term, a tag may be around a function word.
_TERM_POWER, _TAG_POWER = 2, 6


class _Edit(NamedTuple):
    start: int
    end: int
    text: str
    placed: Placed | None = None


@dataclass
class _Pair:
    """Two tags and the marks between them. One tag is None if it stands in another sentence."""

    opening: Placed | None
    closing: Placed | None = None
    children: list["_Pair | Placed"] = field(default_factory=list)


def project(sentence: Sentence, wording: Wording, translation: Translation) -> tuple[str, list[str]]:
    """The translation of one of a sentence's wordings, with all that belongs in it, and any warnings."""
    if sentence.original is not None:
        # A document keeps its lines, and a heading gains no full stop.
        translation.text = translation.text.replace(NEWLINE, " ")
        if wording.text.rstrip()[-1:].isalnum() and not sentence.is_cut:
            translation.text = re.sub(r"(?<=\w{2})[.。]$", "", translation.text)
    if not (wording.marks or wording.terms or sentence.original):
        return translation.text, []
    if not (_WORD.search(translation.text) and _WORD.search(wording.text)):
        return sentence.original or wording.text, [_UNTRANSLATED]
    projection = _Projection(wording, translation)
    return projection.text(), projection.faults


class _Projection:
    """Words are numbered on each side, and a `range` is a run of the translation's."""

    def __init__(self, wording: Wording, translation: Translation) -> None:
        self._wording, self._translation = wording, translation
        self._source, self._text = wording.text, translation.text
        self._sources = [each.span() for each in _WORD.finditer(self._source)]
        self._words = [each.span() for each in _WORD.finditer(self._text)]
        self._stand_ins = wording.stand_ins_in(self._text) or {}
        self.faults: list[str] = []

    def text(self) -> str:
        replaced = [_Edit(*span, each.mark.text, each) for each, span in self._stand_ins.items()]
        replaced += self._term_edits(list(self._stand_ins.values()))
        tree = _tree([each for each in self._wording.marks if not each.has_stand_in and _is_inline(each)])
        inserted, done = [], 0
        for edit in self._placed(tree, range(len(self._words))):
            # Tags stay in their order, which nests them, and out of what is replaced.
            place = max(edit.start, done)
            for each in (each for each in replaced if each.start < place < each.end):
                place = each.start if edit.placed and edit.placed.mark.kind == "open" else each.end
            done = max(place, done)
            inserted.append(edit._replace(start=done, end=done))
        edits = [*inserted, *replaced]
        edits += self._breaks(edits)
        text, done = "", 0
        for start, end, new, _ in self._in_turn(sorted(edits, key=lambda each: each[:2])):
            text, done = text + self._text[done:start] + new, max(done, end)
        return text + self._text[done:]

    @cached_property
    def _drops(self) -> NDArray[np.float64]:
        """[source words, tokens]"""
        return self._translation.drops(self._sources)

    @cached_property
    def _relevance(self) -> NDArray[np.float64]:
        """[source words, words]"""
        rows, columns = ((np.arange(len(each)) + 0.5) / len(each) for each in (self._sources, self._words))
        relevance = self._translation.by_word(self._drops, self._words)
        return relevance + _DIAGONAL * (1 - np.abs(rows[:, None] - columns)) ** 2

    def _is_within(self, start: int, end: int) -> NDArray[np.bool_]:
        """[source words]"""
        return np.array([start < last and first < end for first, last in self._sources])

    def _gains(self, start: int, end: int) -> NDArray[np.float64]:
        """[words]: from 1, for one that translates only those characters of the source, to -1."""
        if (within := self._is_within(start, end)).all():
            return np.ones(len(self._words))
        inside, outside = (self._relevance[each].max(0, initial=0) for each in (within, ~within))
        return (inside - outside) / (inside + outside + _NOISE)

    def _run_of(
        self, span: Span, within: range, taken: set[int], power: int, longest: int = 0
    ) -> range | None:
        """The free words that translate those characters of the source."""
        gains, sources = self._gains(*span), self._is_within(*span)
        if not sources.all() and (free := [each for each in within if each not in taken]):
            # A preposition may depend on nothing else, so the word that depends on them most is always in.
            strength = self._relevance[sources].max(0, initial=0) * (1 + gains) ** power
            gains[max(free, key=lambda each: strength[each])] = len(gains)
        return _best_run(gains, within, taken, longest)

    def _overlapping(self, spans: list[Span]) -> set[int]:
        return {
            number
            for number, (first, last) in enumerate(self._words)
            if any(start < last and first < end for start, end in spans)
        }

    def _term_edits(self, taken: list[Span]) -> Iterator[_Edit]:
        missing = self._wording.missing_terms(self._text)
        if not missing:
            return
        terms = self._wording.terms
        found = {each.target: occurrences(each.target, self._text) for each in terms}
        taken = [*taken, *(span for spans in found.values() for span in spans)]
        lacking = [each for each in terms if each.target in missing]
        # What the model got right belongs to the occurrence that it is aligned with.
        for target in missing:
            for word in (min(self._overlapping([span]), default=0) for span in found[target]):
                same = (each for each in lacking if each.target == target)
                lacking.remove(max(same, key=lambda each: self._gains(*each.span)[word]))
        replaced: dict[str, str] = {}
        # Hiding one of several equal words changes little, so the clearest shows what the model calls them.
        for term in sorted(
            lacking, key=lambda each: -self._relevance[self._is_within(*each.span)].max(initial=0)
        ):
            used, own = self._overlapping(taken), replaced.get(term.target)
            alike = [
                each
                for at, each in enumerate(self._words)
                if self._text[slice(*each)] == own and at not in used
            ]
            yield (
                edit := _Edit(alike[0][0], alike[0][1], term.target) if alike else self._term_edit(term, used)
            )
            replaced.setdefault(term.target, self._text[edit.start : edit.end])
            taken.append((edit.start, edit.end))

    def _term_edit(self, term: Term, taken: set[int]) -> _Edit:
        """Replaces the model's own translation of the term, or inserts it if the model has none."""
        gains, within = self._gains(*term.span), self._is_within(*term.span)
        is_spaced = not is_unspaced(self._text[self._words[0][0]])
        longest = max(int(within.sum()), len(term.target.split())) if is_spaced else len(self._words)
        run = self._run_of(term.span, range(len(self._words)), taken, _TERM_POWER, longest)
        # The lesser part of a compound has no gain, but a clear drop.
        if run is None or (
            gains[run].max() <= 0 and self._relevance[within][:, run].max(initial=0) < _CLEAR_DROP
        ):
            gap, space = self._gap(term.span[0], range(len(self._words))), " " * is_spaced
            if gap == len(self._words):
                return _Edit(end := self._words[-1][1], end, space + term.target)
            return _Edit(start := self._words[gap][0], start, term.target + space)
        first, last = self._words[run[0]][0], self._words[run[-1]][1]
        inside, outside = (self._drops[each].max(0, initial=0) for each in (within, ~within))
        start, end = self._own_part((first, last), inside, outside)
        target = (
            capitalized(term.target)
            if start == self._words[0][0] and self._text[start].isupper()
            else term.target
        )
        hyphens = (
            "-" * (is_spaced and first < place < last and self._text[place - 1 : place + 1].isalpha())
            for place in (start, end)
        )
        return _Edit(start, end, target.join(hyphens))

    def _own_part(self, words: Span, inside: NDArray[np.float64], outside: NDArray[np.float64]) -> Span:
        """Of a compound, the part that translates another word stays.

        `inside` and `outside` [tokens] are the greatest drops for the term's words and for the others.
        """
        (first, last), spans = words, self._translation.spans
        tokens = [at for at, (start, end) in enumerate(spans) if start < last and first < end]
        own = max(tokens, key=lambda at: inside[at] - outside[at])
        others = [at for at in tokens if outside[at] > max(2 * inside[at], _CLEAR_DROP) and at != own]
        start = max(first, spans[own][0]) if any(at < own for at in others) else first
        end = min([last, *(spans[at][0] for at in others if at > own)])
        return start + (self._text[start] == " "), end

    def _gap(self, place: int, within: range) -> int:
        """The word before which the source's text up to `place` is best taken to end."""
        if not self._is_within(0, place).any():
            return within.start
        return within.start + int(np.cumsum([0, *self._gains(0, place)[within]]).argmax())

    def _placed(self, nodes: list[_Pair | Placed], within: range) -> Iterator[_Edit]:
        """The marks in order, with each pair's children inside it."""
        runs: list[range] = []
        ordered: list[tuple[tuple[int, int], list[_Edit]]] = []
        pairs = [each for each in nodes if isinstance(each, _Pair)]
        for pair in sorted(pairs, key=lambda each: bool(each.opening and each.closing)):
            taken = {word for run in runs for word in run}
            start = pair.opening.span[0] if pair.opening else 0
            end = pair.closing.span[0] if pair.closing else len(self._source)
            if pair.opening and pair.closing:
                run = self._run_of((start, end), within, taken, _TAG_POWER)
            elif pair.opening:
                run = range(max(min(self._gap(start, within), within.stop - 1), len(taken)), within.stop)
            else:
                run = range(within.start, max(self._gap(end, within), within.start + 1))
            if not run:  # There are more tags than words.
                marks = [_Edit(0, 0, each.mark.text, each) for each in _flattened(pair)]
                last = self._words[within[-1]][1]
                key = (within.stop, 1) if not pair.closing else (within[-1], 2)
                ordered.append((key, [each._replace(start=last) for each in marks]))
                continue
            runs.append(run)
            edits = list(self._placed(pair.children, run))
            if pair.opening:
                edits.insert(0, self._at_edge(pair.opening, run[0], is_before=True))
            if pair.closing:
                edits.append(self._at_edge(pair.closing, run[-1], is_before=False))
            ordered.append(((run[0], 1), edits))
        for point in (each for each in nodes if isinstance(each, Placed)):
            place, gap = point.span[0], self._gap(point.span[0], within)
            # It leans on the word that it touched, or on the one before if punctuation came next.
            leans_back = not point.before or not self._source[place:].lstrip()[:1].isalnum()
            is_before = gap == within.start or not (leans_back or gap == within.stop)
            word = gap if is_before else gap - 1
            for run in (each for each in runs if word in each):
                word = run[0] if is_before else run[-1]
            edit = self._at_edge(point, word, is_before=is_before)
            space = point.after if is_before else point.before
            if not self._source[place - 1 : place].isalnum() or point.before:
                is_attached = not point.after and self._source[place : place + 1].isalnum()
                space = space or ("" if is_attached and is_before else point.before or point.after)
            edit = edit._replace(text=edit.text + space if is_before else space + edit.text)
            ordered.append(((word, 0 if is_before else 2), [edit]))
        for _, edits in sorted(ordered, key=lambda each: each[0]):
            yield from edits

    def _at_edge(self, placed: Placed, word: int, *, is_before: bool) -> _Edit:
        """Beside a word, and beyond its punctuation if the mark was beyond the source's."""
        at, (start, end) = placed.span[0], self._words[word]
        if is_before:
            between = self._text[self._words[word - 1][1] if word else 0 : start]
            if not self._source[at:].lstrip()[:1].isalnum() or not (word or self._source[:at].strip()):
                start -= len(between.rpartition(" ")[2] if word else between)
            return _Edit(start, start, placed.mark.text, placed)
        is_last = word == len(self._words) - 1
        between = self._text[end : None if is_last else self._words[word + 1][0]]
        if not self._source[:at].rstrip()[-1:].isalnum() or (is_last and not self._source[at:].strip()):
            end += len(between if is_last else between.partition(" ")[0])
        return _Edit(end, end, placed.mark.text, placed)

    def _breaks(self, edits: list[_Edit]) -> Iterator[_Edit]:
        """Line breaks, as far into the translation as they were into the source."""
        gaps = [
            (start - (self._text[start - 1] == " "), start)
            for start, _ in self._words[1:]
            if (self._text[start - 1] == " " or is_unspaced(self._text[start]))
            and not re.match(r"\d+[.)]", self._text[start:])  # It would begin a list.
            and not any(each.start < start <= each.end for each in edits if each.start < each.end)
        ]
        breaks = [each for each in self._wording.marks if not _is_inline(each)]
        for left, each in zip(range(len(breaks) - 1, -1, -1), breaks, strict=True):
            wanted = each.span[0] * len(self._text) / len(self._source)
            near = min(
                gaps[: len(gaps) - left] or gaps[:1], key=lambda gap: abs(gap[0] - wanted), default=None
            )
            gaps = [gap for gap in gaps if near and gap > near]
            start, end = near or (len(self._text), len(self._text))
            yield _Edit(start, end, each.mark.text)

    def _in_turn(self, edits: list[_Edit]) -> list[_Edit]:
        """A program fills `%s` and `{}` in turn, so they come in the source's order."""
        wanted = [each for each in self._wording.marks if each.mark.is_filled_in_turn]
        slots = [(at, each.placed) for at, each in enumerate(edits) if each.placed in wanted]
        for (at, found), right in zip(slots, wanted, strict=True):
            if found and found != right:
                edits[at] = edits[at]._replace(text=edits[at].text.replace(found.mark.text, right.mark.text))
                self.faults = [_REORDERED]
        return edits


def _is_inline(placed: Placed) -> bool:
    return placed.mark.kind != "break"


def _tree(marks: list[Placed]) -> list[_Pair | Placed]:
    stack = [_Pair(None)]
    for each in marks:
        if each.mark.kind == "open":
            stack[-1].children.append(pair := _Pair(each))
            stack.append(pair)
        elif each.mark.kind != "close":
            stack[-1].children.append(each)
        elif len(stack) > 1:
            stack.pop().closing = each
        else:
            stack[0].children = [_Pair(None, each, stack[0].children)]
    return stack[0].children


def _flattened(node: _Pair | Placed) -> list[Placed]:
    if isinstance(node, Placed):
        return [node]
    inner = (each for child in node.children for each in _flattened(child))
    return [each for each in (node.opening, *inner, node.closing) if each]


def _best_run(gains: NDArray[np.float64], within: range, taken: set[int], longest: int = 0) -> range | None:
    """The run of free words with the greatest sum of `gains`."""
    sums, best, most = np.cumsum([0, *gains]).tolist(), None, -np.inf
    for first in within:
        for last in range(first, min(first + longest, within.stop) if longest else within.stop):
            if last in taken:
                break
            if (total := sums[last + 1] - sums[first]) > most:
                best, most = range(first, last + 1), total
    return best
