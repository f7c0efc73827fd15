"""Translates the lines of a document by passage, and gives each line its part of the translation."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import tee

from trainkit.data.corpus.span import Conversation
from trainkit.errors import UserError
from trainkit.generation.documents.passages import Passage, passages
from trainkit.generation.predictor import Prediction
from trainkit.readers.words import NEWLINE


def by_line(
    inputs: Iterable[str | Conversation],
    translate: Callable[..., Iterator[list[Prediction]]],
    *,
    are_apart: bool,
) -> Iterator[list[Prediction]]:
    """One prediction for each input. `translate` is a `Predictor`'s `predict`.

    An input may hold several lines. Inputs that `are_apart` are a document each.
    """
    heights, numbers = deque[int](), deque[int]()

    def lines_of(number: int, text: str | Conversation) -> list[str]:
        if not isinstance(text, str):
            raise UserError(f"input {number} is a conversation, and --document takes text")
        lines = text.replace(NEWLINE, "\n").replace("\r\n", "\n").split("\n")
        heights.append(len(lines))
        numbers.extend([number] * len(lines))
        return lines

    def numbered(found: Iterable[Passage]) -> Iterator[int]:
        for each in found:
            yield min(numbers.popleft() for _ in range(each.lines))

    texts = (lines_of(*each) for each in enumerate(inputs, start=1))
    documents: Iterable[Iterable[str]] = texts if are_apart else [(line for text in texts for line in text)]
    found, copies = tee(each for document in documents for each in passages(document))
    done: list[Prediction] = []
    for (prediction,) in translate(found, numbers=numbered(copies)):
        done += (replace(prediction, text=line) for line in prediction.text.split("\n"))
        while heights and len(done) >= heights[0]:
            own, done = done[: heights[0]], done[heights.popleft() :]
            worst = min(own, key=lambda each: -math.inf if math.isnan(each.score) else each.score)
            reason = min(each.finish_reason for each in own)
            yield [replace(worst, text=NEWLINE.join(each.text for each in own), finish_reason=reason)]
