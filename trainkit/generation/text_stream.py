"""An output's text while it is being written: only what no later token can change."""

from collections.abc import Sequence

from trainkit.generation.predictor import Predictor
from trainkit.generation.request import Delta, FinishReason, Request
from trainkit.readers.words import NEWLINE

# Enough tokens for a decoder to see that what follows is not a text's start.
_CONTEXT_TOKENS = 8
# A transform that rewrites text, such as a detokenizer, reaches no further back.
_UNSETTLED_WORDS = 3
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class TextStream:
    """The pieces that `add` returns join to the text that `predict` gives, up to the first of `stops`."""

    def __init__(self, predictor: Predictor, request: Request, stops: Sequence[str] = ()) -> None:
        self._predictor, self._request, self._stops = predictor, request, stops
        self._rewrites = predictor.rewrites_output
        self._tokens: list[int] = []
        # The counts of tokens that end on a whole character.
        self._boundaries = [0]
        self._text, self._sent = "", 0
        self.finish_reason: FinishReason | None = None

    def add(self, delta: Delta) -> str:
        self._tokens += [each for each in delta.tokens if each not in self._request.params.end_ids]
        self.finish_reason = delta.finish_reason
        # A decoder gives up on a whole run of byte tokens if any part of it is no character.
        if not self.finish_reason and self._predictor.is_byte(self._tokens[-1]):
            return ""
        if self.finish_reason or self._rewrites or self._boundaries[-1] < _CONTEXT_TOKENS:
            text = self._predictor.text_of(self._tokens, self._request).replace(NEWLINE, "\n")
        else:
            # Decoding all of it at each token would take quadratic time.
            done = self._boundaries[-1]
            start = next(each for each in reversed(self._boundaries) if each <= done - _CONTEXT_TOKENS)
            text = self._text + self._predictor.spelled(self._tokens[done:], self._tokens[start:done])
        if not self.finish_reason:
            if text.endswith(_INCOMPLETE):
                return ""
            self._boundaries.append(len(self._tokens))
        self._text, end = text, len(text)
        if self._rewrites and not self.finish_reason:
            end = _before_last_words(text)
        # What has been sent holds no stop, nor the start of one.
        if found := [at for each in self._stops if (at := text.find(each, self._sent)) >= 0]:
            self.finish_reason, end = "stop", min(found)
        elif not self.finish_reason:
            end = min(end, len(text) - longest_overlap(text, self._stops))
        piece, self._sent = text[self._sent : end], max(end, self._sent)
        return piece


def _before_last_words(text: str) -> int:
    head, *words = text.rsplit(maxsplit=_UNSETTLED_WORDS) or [""]
    return len(head) if len(words) == _UNSETTLED_WORDS else 0


def longest_overlap(text: str, markers: Sequence[str]) -> int:
    """The most characters at the text's end that could be the start of a marker."""
    sizes = (size for each in markers for size in range(1, len(each)) if text.endswith(each[:size]))
    return max(sizes, default=0)
