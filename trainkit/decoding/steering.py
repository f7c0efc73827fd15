"""The rules that need all of a row's tokens, its prompt's too. They act as those of `transformers` do."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from trainkit.decoding.stepper import Request
from trainkit.formats.generation import TokenRules
from trainkit.model.placement import to_device


@dataclass(frozen=True)
class HistoryRules:
    repetition_penalty: float = 1.0
    tokens: TokenRules = field(default_factory=TokenRules)

    @property
    def acts(self) -> bool:
        return self != HistoryRules()

    def apply(
        self, log_probabilities: Tensor, rows: Sequence[Request], history: Tensor, normalizers: Tensor | None
    ) -> None:
        """In place. log_probabilities: [rows, vocabulary]. history: [rows, tokens so far], on the host.

        With `normalizers`, [rows, 1], the penalty is on the logits that they give back.
        """
        device, size = log_probabilities.device, log_probabilities.shape[1]
        texts = [[*row.prefix, *own] for row, own in zip(rows, history.tolist(), strict=True)]
        if self.repetition_penalty != 1:
            self._penalize(log_probabilities, texts, 0 if normalizers is None else normalizers)
        banned = [
            place * size + token
            for place, text in enumerate(texts)
            for token in self._banned_after(text, is_first=not history.shape[1])
            if token < size
        ]
        log_probabilities.view(-1).index_fill_(0, to_device(np.array(banned, np.int64), device), -torch.inf)
        for place, (row, text) in enumerate(zip(rows, texts, strict=True)):
            is_last = history.shape[1] == row.limit - 1
            forced = (is_last and self.tokens.forced_last) or (len(text) == 1 and self.tokens.forced_first)
            if forced:
                log_probabilities[place] = -torch.inf
                log_probabilities[place].index_fill_(0, to_device(np.array(forced), device), 0)

    def _penalize(self, log_probabilities: Tensor, texts: list[list[int]], offset: Tensor | int) -> None:
        seen, penalty = [list(set(each)) for each in texts], self.repetition_penalty
        longest = max(map(len, seen))
        padded = np.array([each + each[:1] * (longest - len(each)) for each in seen])
        ids = to_device(padded, log_probabilities.device)
        scores = log_probabilities.gather(1, ids) + offset
        log_probabilities.scatter_(
            1, ids, torch.where(scores < 0, scores * penalty, scores / penalty) - offset
        )

    def _banned_after(self, text: list[int], *, is_first: bool) -> list[int]:
        ends = [
            each[-1]
            for each in self.tokens.banned_runs
            if tuple(text[len(text) - len(each) + 1 :]) == each[:-1]
        ]
        return [*ends, *(self.tokens.banned_first if is_first else ())]
