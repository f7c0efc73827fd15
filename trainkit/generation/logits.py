"""Logits processing: what any search may write next, and how its results are scored."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from trainkit.config.sections.inference import InferenceConfig
from trainkit.formats.hf.generation import TokenRules
from trainkit.generation.decode_batch import Request
from trainkit.kernels.device import to_device

# The rules that need all of a row's tokens, its prompt's too. They act as those of `transformers` do.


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


@dataclass(frozen=True)
class Hypothesis:
    """Generated ids without the end token, and their log-probability over the length penalty."""

    ids: list[int]
    score: float
    is_cut: bool = False


@dataclass(frozen=True)
class LogitsProcessor:
    """Any of `end_ids` ends an output. `text_of` spells ids out, for the `stop_strings`."""

    config: InferenceConfig
    end_ids: Sequence[int]
    banned_ids: Sequence[int]
    steering: HistoryRules = field(default_factory=HistoryRules)
    text_of: Callable[[Sequence[int]], str] = lambda _: ""
    _barred: dict[tuple[torch.device, bool], Tensor] = field(default_factory=dict, init=False, compare=False)

    def restrict(self, log_probabilities: Tensor, history: Tensor) -> Tensor:
        """Sets what may not follow to -inf, in place, and without waiting for the device.

        log_probabilities: [rows, vocabulary]. history: [rows, tokens so far], on the host.
        """
        device, size = log_probabilities.device, self.config.block_ngram_repeat
        ending = log_probabilities[:, self.end_ids[0]]
        unrestricted_ending = ending.clone() if 0 < size <= history.shape[1] else None
        barred = self._barred_ids(device, may_end=history.shape[1] >= self.config.min_length)
        log_probabilities.index_fill_(1, barred, -torch.inf)
        if unrestricted_ending is not None:
            runs = history.unfold(1, size, 1)
            would_repeat = (runs[:, :, :-1] == history[:, None, history.shape[1] - size + 1 :]).all(-1)
            rows, places = would_repeat.nonzero(as_tuple=True)
            repeats = rows * log_probabilities.shape[1] + runs[rows, places, -1]
            log_probabilities.view(-1).index_fill_(0, to_device(repeats.numpy(), device), -torch.inf)
            # When every token would repeat, ending early is the only way out.
            stuck = log_probabilities.amax(1) == -torch.inf
            ending.copy_(unrestricted_ending.where(stuck, ending))
        return log_probabilities

    def _barred_ids(self, device: torch.device, *, may_end: bool) -> Tensor:
        if (device, may_end) not in self._barred:
            ids = np.array([*self.banned_ids, *(() if may_end else self.end_ids)], np.int64)
            self._barred[device, may_end] = to_device(ids, device)
        return self._barred[device, may_end]

    def penalty(self, length: int) -> float:
        """What a log-probability is divided by. `length` counts the end token."""
        base = {"avg": length, "wu": (5 + length) / 6, "none": 1}[self.config.length_penalty]
        return base**self.config.alpha

    def says_stop(self, ids: Sequence[int]) -> bool:
        """Whether its last token has completed a stop string."""
        if not (strings := self.config.stop_strings):
            return False
        # Each token holds a byte at least.
        tail = self.text_of(ids[-max(len(each.encode()) for each in strings) - 1 :])
        return any(each in tail for each in strings)

    def hypothesis(self, ids: list[int], log_probability: float, limit: int) -> Hypothesis:
        """`ids` ends with the end token, unless a stop string or its `limit` has ended it."""
        has_end = ids[-1] in self.end_ids
        is_cut = len(ids) >= limit and (bool(self.steering.tokens.forced_last) or not has_end)
        score = log_probability / self.penalty(len(ids))
        return Hypothesis(ids[:-1] if has_end else ids, score, is_cut and not self.says_stop(ids))
