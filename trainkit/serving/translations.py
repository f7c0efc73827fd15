"""The texts of one request to `/translate`, from their sentences to the reply."""

import math
from bisect import bisect_left, bisect_right
from itertools import islice
from statistics import fmean
from typing import Any

from trainkit.generation.documents.glossary import Glossary
from trainkit.generation.documents.passages import passages
from trainkit.generation.pieces import Parts, faults_by_line, pieces_in
from trainkit.generation.predictor import TRUNCATED, Prediction, Predictor
from trainkit.generation.request import Completion, Request
from trainkit.readers.words import NEWLINE
from trainkit.serving.protocol import MOST_OUTPUTS, MOST_SENTENCES, ApiError, TranslateBody


class Translations:
    """A line is a passage in a document. `requests` are those of all lines, and `take` gets their outputs."""

    def __init__(self, predictor: Predictor, body: TranslateBody) -> None:
        given = [body.text] if isinstance(body.text, str) else body.text
        texts = [each.replace("\r\n", "\n").split("\n") for each in given]
        if sum(map(len, texts)) > (most := 4 * MOST_SENTENCES if body.document else MOST_OUTPUTS):
            raise ApiError(400, f"a request may have {most} lines", "text")
        glossary = Glossary.of(body.glossary) if body.glossary else None
        self._predictor = predictor
        self._line_ends = ["\r\n" if body.document and "\r\n" in each else "\n" for each in given]
        self.requests: list[Request] = []
        self._lines: list[Parts] = []
        self._texts: list[range] = []
        self._owners: list[int] = []
        for text in texts:
            first = len(self._lines)
            for line in passages(text) if body.document else text:
                self._add(predictor.parts_of(line, "a line", glossary))
            self._texts.append(range(first, len(self._lines)))
        self._completions: dict[int, Completion] = {}
        self._predictions: dict[int, Prediction] = {}

    def _add(self, parts: Parts) -> None:
        for request in (each for piece in pieces_in(parts) for each in piece.requests):
            self.requests += self._predictor.samples(request)
        if len(self.requests) > MOST_SENTENCES:
            raise ApiError(400, f"a request may have {MOST_SENTENCES} sentences or pieces of them", "text")
        self._owners += [len(self._lines)] * (len(self.requests) - len(self._owners))
        self._lines.append(parts)

    def take(self, index: int, completion: Completion) -> None:
        """On the engine's thread, because putting a line together may run the model."""
        self._completions[index], line = completion, self._owners[index]
        own = range(bisect_left(self._owners, line), bisect_right(self._owners, line))
        if not all(each in self._completions for each in own):
            return
        pieces, done = pieces_in(self._lines[line]), map(self._completions.pop, own)
        samples = len(own) // sum(len(each.requests) for each in pieces)
        for piece in pieces:
            found = (list(islice(done, samples)) for _ in piece.requests)
            piece.outputs = [[each for best in some for each in (best, *best.runners_up)] for some in found]
        self._predictions[line] = self._predictor.predictions_of(self._lines[line])[0]

    def reply(self) -> list[dict[str, Any]]:
        return list(map(self._joined, self._texts, self._line_ends))

    def _joined(self, numbers: range, line_end: str) -> dict[str, Any]:
        lines = [
            self._predictions.get(each) or self._predictor.predictions_of(self._lines[each])[0]
            for each in numbers
        ]
        score = fmean([self._predictions[each].score for each in numbers if each in self._predictions] or [0])
        # `finish_reason` tells of a truncated output.
        faults = [
            each for each in faults_by_line((at, self._lines[at]) for at in numbers) if each != TRUNCATED
        ]
        return {
            "text": line_end.join(each.text.replace(NEWLINE, line_end) for each in lines),
            "score": score if math.isfinite(score) else None,
            "finish_reason": min(each.finish_reason for each in lines),
            **({"warnings": faults} if faults else {}),
        }
