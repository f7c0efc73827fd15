"""Word alignment by prediction difference (Li et al. 2019).

A target token translates the source word without which the model finds it least likely. That needs only
forward passes, so it works on either back end.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

import numpy as np
import regex
import torch
from numpy.typing import NDArray

from trainkit.generation.request import Request
from trainkit.models.base import Model
from trainkit.readers.sentences import Span
from trainkit.readers.words import NEWLINE
from trainkit.records import IGNORED, Batch, common_length

_TOKENS_AT_ONCE = 2048
_WORD = re.compile(rf"(?:(?!{NEWLINE})\S)+|{NEWLINE}")
_WITHOUT_PUNCTUATION = regex.compile(r"[^\s\p{P}](?:\S*[^\s\p{P}])?")


@dataclass(frozen=True)
class Aligner:
    """`encode` gives a text's encoder input, and `decode` the text of an output's first tokens.

    A word is hidden behind the first of `masks` that it does not consist of.
    """

    model: Model
    encode: Callable[[str], list[int]]
    decode: Callable[[Sequence[int], Request], str]
    masks: Sequence[int]


class Translation:
    """A model's output for a `source`: its `ids`, without the end token, and their `text`."""

    def __init__(self, aligner: Aligner, source: str, request: Request, ids: list[int]) -> None:
        self._aligner, self._source, self._request, self._ids = aligner, source, request, ids
        self.text = aligner.decode(ids, request)

    @cached_property
    def spans(self) -> list[Span]:
        """Each token's characters in `text`, with any space before them."""
        starts = (self._aligner.decode(self._ids[:each], self._request) for each in range(len(self._ids)))
        ends = np.maximum.accumulate([*(common_length(each, self.text) for each in starts), len(self.text)])
        return list(zip(ends[:-1].tolist(), ends[1:].tolist(), strict=True))

    @torch.no_grad()
    def drops(self, words: Sequence[Span]) -> NDArray[np.float64]:
        """[words, tokens]: how far each token's log-probability falls when a word of the source is hidden."""
        model, prompt, source = self._aligner.model, self._request.prompt, self._request.source or []
        sources = [source, *(self._hiding(each, source) for each in words)]
        inputs, labels = [*prompt, *self._ids[:-1]], [*[IGNORED] * (len(prompt) - 1), *self._ids]
        rows, found = max(_TOKENS_AT_ONCE // max(len(inputs), len(source)), 1), []
        for first in range(0, len(sources), rows):
            some = sources[first : first + rows]
            batch = Batch.of([inputs] * len(some), [labels] * len(some), some)
            found.append(model.lm_head.token_logprobs(model(batch), batch.labels)[0].cpu().numpy())
        logprobs = np.concatenate(found).astype(np.float64).reshape(len(sources), -1)
        return (logprobs[0] - logprobs[1:]).clip(0)

    def _hiding(self, word: Span, source: list[int]) -> list[int]:
        # Transforms may add to a text, so a word's tokens are found by encoding the text up to it.
        start, end = (
            common_length(self._aligner.encode(self._source[:each].rstrip()), source) for each in word
        )
        hidden = source[start : max(end, start + 1)]
        mask = next((each for each in self._aligner.masks if set(hidden) != {each}), 0)
        return [*source[:start], *[mask] * len(hidden), *source[start + len(hidden) :]]

    def by_word(self, drops: NDArray[np.float64], words: Sequence[Span]) -> NDArray[np.float64]:
        """[source words, tokens] -> [source words, `words` of the text]"""
        sums = np.zeros((len(drops), len(words)))
        for token, (start, end) in enumerate(self.spans):
            # A lone space, or a character's first byte, begins the next word.
            end += not self.text[start:end].strip()
            for word, (first, last) in enumerate(words):
                sums[:, word] += drops[:, token] * (start < last and first < end)
        return sums

    def links(self) -> Iterator[tuple[int, int]]:
        """For each word of the text: where its source word starts, and where it does."""
        sources, words = word_spans(self._source), word_spans(self.text)
        if sources and words:
            drops = self.by_word(self.drops(sources), words)
            # Hiding some words lowers every other, so a drop counts by its share of all that the word causes.
            best = (drops**2 / drops.sum(1, keepdims=True).clip(1e-9)).argmax(0)
            yield from ((sources[source][0], word[0]) for source, word in zip(best, words, strict=True))

    def replace_unknowns(self, unknown: int) -> None:
        """Puts a word of the source in the place of each word that has the unknown token."""
        sources = [each.span() for each in _WITHOUT_PUNCTUATION.finditer(self._source)]
        if unknown not in self._ids or not sources:
            return
        drops, spans = self.drops(sources), self.spans
        for token in (at for at, each in enumerate(self._ids) if each == unknown):
            start, end = spans[token]
            start = end - len(self.text[start:end].lstrip())
            if start == end:
                continue
            head = "".join(takewhile(str.isalnum, reversed(self.text[:start])))[::-1]
            tail = "".join(takewhile(str.isalnum, self.text[end:]))
            start, end = start - len(head), end + len(tail)
            # Where only a letter is unknown, a word is copied only if it has the others.
            words = (
                self._source[slice(*sources[each])] for each in np.argsort(-drops[:, token], kind="stable")
            )
            word = next((each for each in words if each.startswith(head) and tail in each), "")
            if not word:
                continue
            self.text = self.text[:start] + word + self.text[end:]
            # The token gets the whole word.
            after, shift = start + len(word), len(word) - (end - start)
            spans[:token] = [(min(first, start), min(last, start)) for first, last in spans[:token]]
            spans[token + 1 :] = [
                (max(a + shift, after), max(b + shift, after)) for a, b in spans[token + 1 :]
            ]
            spans[token] = start, after


def word_spans(text: str) -> list[Span]:
    return [each.span() for each in _WORD.finditer(text)]


def pharaoh(links: Sequence[tuple[int, int]], source: str, target: str) -> str:
    """Links between characters, as `0-0 2-1`: the numbers of their words in the source and the target."""
    starts = [[start for start, _ in word_spans(each)] for each in (source, target)]
    words = (
        np.searchsorted(each, [link[side] for link in links], "right") - 1 for side, each in enumerate(starts)
    )
    return " ".join(f"{first}-{second}" for first, second in sorted(set(zip(*words, strict=True))))
