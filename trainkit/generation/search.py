"""What sampling and beam search share: the outputs so far, and the rules on which token may come next."""

from abc import ABC, abstractmethod
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from random import Random
from typing import Any, Self

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor

from trainkit.formats.hf.generation import TokenRules
from trainkit.generation.request import Completion, Delta, Request
from trainkit.kernels.device import at_least_fp32, to_device
from trainkit.models.base import DecodingCache
from trainkit.records import Booleans, Integers

_PADDING = -1


@dataclass
class RequestState:
    """`finished` holds the hypotheses of a beam that have ended."""

    id: int
    request: Request
    finished: list[Completion] = field(default_factory=list)

    @cached_property
    def random(self) -> Random:
        return Random(self.request.seed)


class Search(ABC):
    """The running requests that have the same parameters, but for `max_length`, and their KV cache.

    A row is one hypothesis. A request has one row at first, and then `beam_size` neighbouring ones.
    `_tokens` and `_logprobs` are [rows, longest output], padded on the left, and `_scores` are their sums.
    `_lengths` and `_limits` are [requests]. All of these are on the host.
    """

    def __init__(self, states: list[RequestState], cache: DecodingCache) -> None:
        self.states = states
        self.cache = cache
        self._params = params = states[0].request.params
        self._tokens = np.zeros((len(states), 0), np.int64)
        self._logprobs = np.zeros((len(states), 0), np.float32)
        self._scores = np.zeros(len(states), np.float32)
        self._lengths = np.zeros(len(states), np.int64)
        self._limits = np.array([each.request.params.max_length for each in states])
        self._end_ids = np.array(params.end_ids)
        self._banned_ids = to_device(np.array(params.token_rules.banned, np.int64), cache.device)
        self._has_sequence_rules = replace(params.token_rules, banned=(), renormalizes=False) != TokenRules()

    @abstractmethod
    def propose(self, logits: Tensor) -> list[Tensor]:
        """Picks next tokens on the device, without waiting for it. Overwrites logits: [rows, vocabulary]."""

    @abstractmethod
    def accept(self, proposal: list[NDArray[Any]], *, streams: bool) -> list[Delta]:
        """Extends the outputs by what `propose` returned, now on the host, and drops finished requests.

        Unless it `streams`, only those get a delta.
        """

    @property
    def last_tokens(self) -> Integers:
        """[rows]: the decoder's next input, which the cache does not hold yet."""
        return self._tokens[:, -1]

    @property
    def outputs(self) -> list[list[int]]:
        """Each row's tokens so far."""
        return [self._output(row)[1] for row in range(len(self._scores))]

    @property
    def sequence_lengths(self) -> Integers:
        """[requests]: of the prompt and the output together."""
        return self._lengths + np.array([len(each.request.prompt) for each in self.states], np.int64)

    def split_off(self, leaving: Booleans) -> Self:
        """Moves those requests to a search of their own, to which the caller must give a cache."""
        part, rows = copy(self), leaving.repeat(len(self._scores) // len(leaving))
        del part.cache
        part.states = [self.states[index] for index in np.flatnonzero(leaving)]
        part._lengths, part._limits = self._lengths[leaving], self._limits[leaving]
        part._tokens, part._logprobs, part._scores = (
            self._tokens[rows],
            self._logprobs[rows],
            self._scores[rows],
        )
        self.keep(~leaving)
        return part

    def merge(self, other: "Search") -> None:
        """Takes over the requests of a search with the same parameters. Both have made a step."""
        longest = max(self._lengths.max(), other._lengths.max())

        def join(*arrays: NDArray[Any]) -> NDArray[Any]:
            padded = (np.pad(each, ((0, 0), (longest, 0)), constant_values=_PADDING) for each in arrays)
            return np.concatenate([each[:, -longest:] for each in padded])

        self._tokens = join(self._tokens, other._tokens)
        self._logprobs = join(self._logprobs, other._logprobs)
        self._scores = np.concatenate([self._scores, other._scores])
        self._lengths = np.concatenate([self._lengths, other._lengths])
        self._limits = np.concatenate([self._limits, other._limits])
        self.states += other.states
        self.cache.merge(other.cache)

    def keep(self, running: Booleans, parents: Integers | None = None) -> Integers:
        """Keeps the `running` requests, and returns their former indices, in their new order.

        parents: [requests, rows of each]. Each row becomes a copy of its parent, by default itself.
        The last requests fill the gaps, so that little of the cache moves: [0, 2, 3, 5] -> [0, 5, 2, 3].
        """
        kept = np.arange(np.count_nonzero(running))
        if parents is None:
            if len(kept) == len(running):
                return kept
            parents = np.arange(len(self._scores)).reshape(len(running), -1)
        if has_gaps := len(kept) < len(running):
            kept[~running[: len(kept)]] = len(kept) + np.flatnonzero(running[len(kept) :])
            self._lengths, self._limits = self._lengths[kept], self._limits[kept]
            self.states = [self.states[index] for index in kept.tolist()]
        rows = parents[kept].ravel()
        self._tokens, self._logprobs = self._tokens[rows], self._logprobs[rows]
        self._scores = self._scores[rows]
        if self.states:
            self.cache.select(rows, kept if has_gaps else None)
        return kept

    def _append(self, tokens: Integers, logprobs: NDArray[Any], scores: NDArray[Any]) -> None:
        """Each has a value for each row."""
        self._tokens = np.concatenate([self._tokens, tokens.reshape(-1, 1)], axis=1)
        self._logprobs = np.concatenate([self._logprobs, logprobs.reshape(-1, 1)], axis=1)
        self._scores, self._lengths = scores.ravel(), self._lengths + 1

    def _output(self, row: int) -> tuple[Request, list[int]]:
        """A row's request, and its tokens so far."""
        index = row * len(self.states) // len(self._scores)
        start = self._tokens.shape[1] - self._lengths[index]
        return self.states[index].request, self._tokens[row, start:].tolist()

    def _ends(self, rows: Integers, tokens: Integers) -> Booleans:
        """Whether each token would end its row's output. All are [requests, candidates]."""
        ends = (self._lengths + 1 >= self._limits)[:, None]
        for end_id in self._params.end_ids:
            ends = ends | (tokens == end_id)
        if stop := self._params.stop:
            candidates = zip(rows[~ends].tolist(), tokens[~ends].tolist(), strict=True)
            ends[~ends] = [stop([*self._output(row)[1], token]) for row, token in candidates]
        return ends

    def _complete(self, row: int, token: int, logprob: float, total: float) -> Completion:
        """A row's output, ended by `token`. `total` is the log-probability of it all."""
        request, before = self._output(row)
        params, tokens = request.params, [*before, token]
        logprobs = [*self._logprobs[row, self._logprobs.shape[1] - len(before) :].tolist(), logprob]
        chose_to_end = token in params.end_ids and not params.token_rules.forced_last
        stopped = len(tokens) < params.max_length or chose_to_end or (params.stop and params.stop(tokens))
        score = total / params.length_divisor(len(tokens))
        return Completion(tokens, logprobs, score, "stop" if stopped else "length")

    def _process_logits(self, logits: Tensor) -> Tensor:
        """[rows, vocabulary] -> log-probabilities, in at least fp32, with -inf for what may not come next."""
        params = self._params
        penalizes = params.repetition_penalty != 1
        # As in `transformers`, beam search penalizes log-probabilities, and the other searches logits.
        offset = logits.float().logsumexp(1, keepdim=True) if penalizes and params.beam_size == 1 else 0
        if logits.is_cpu and logits.dtype == torch.float32:
            # A second tensor of this size would be mapped afresh, page by page, at every step.
            logprobs = torch.log_softmax(logits, 1, out=logits)
        else:
            logprobs = logits.log_softmax(1, dtype=at_least_fp32(logits.dtype))
        if penalizes or self._has_sequence_rules:
            outputs = [self._output(row) for row in range(len(logprobs))]
            if penalizes:
                seen = [list({*request.prompt, *tokens}) for request, tokens in outputs]
                _penalize_repetition(logprobs, seen, params.repetition_penalty, offset)
            if self._has_sequence_rules:
                _apply_token_rules(logprobs, outputs, params.token_rules)
        if 0 < params.block_ngram_repeat <= self._tokens.shape[1]:
            self._ban_repeated_ngrams(logprobs, params.block_ngram_repeat)
        else:
            self._ban_tokens(logprobs)
        if params.token_rules.renormalizes:
            # A row in which all is banned stays so.
            logprobs -= logprobs.logsumexp(1, keepdim=True).nan_to_num_(torch.nan, neginf=0)
        return logprobs

    def _ban_tokens(self, logprobs: Tensor) -> None:
        """In place: the tokens that are always banned, and an end before `min_length`."""
        logprobs.index_fill_(1, self._banned_ids, -torch.inf)
        if self._params.min_length:
            # A forced end wins over `min_length`.
            least = np.minimum(
                self._params.min_length, self._limits - bool(self._params.token_rules.forced_last)
            )
            rows = np.flatnonzero((self._lengths < least).repeat(len(self._scores) // len(self._lengths)))
            if len(rows):
                _ban(logprobs, (rows[:, None] * logprobs.shape[1] + self._end_ids).ravel())

    def _ban_repeated_ngrams(self, logprobs: Tensor, size: int) -> None:
        """In place, along with `_ban_tokens`. When no token is left, ending early is the only way out."""
        end = logprobs[:, self._params.end_ids[0]]
        end_before_bans = end.clone()
        self._ban_tokens(logprobs)
        ngrams = sliding_window_view(self._tokens, size, axis=1)
        would_repeat = ngrams[:, :, 0] != _PADDING
        for place in range(size - 1):
            would_repeat &= ngrams[:, :, place] == ngrams[:, -1:, place + 1]
        rows, starts = would_repeat.nonzero()
        _ban(logprobs, rows * logprobs.shape[1] + ngrams[rows, starts, -1])
        stuck = (logprobs.amax(1) == -torch.inf) & to_device(self._row_lengths >= size, logprobs.device)
        end.copy_(end_before_bans.where(stuck, end))

    @property
    def _row_lengths(self) -> Integers:
        return self._lengths.repeat(len(self._scores) // len(self._lengths))


def _ban(logprobs: Tensor, flat_indices: Integers) -> None:
    logprobs.view(-1).index_fill_(0, to_device(flat_indices, logprobs.device), -torch.inf)


def _penalize_repetition(
    logprobs: Tensor, seen: list[list[int]], penalty: float, offset: Tensor | int
) -> None:
    """In place, for each row's `seen` tokens. The penalty acts on `logprobs + offset`. offset: [rows, 1]."""
    longest = max(map(len, seen))
    ids = to_device(np.array([each + each[:1] * (longest - len(each)) for each in seen]), logprobs.device)
    scores = logprobs.gather(1, ids) + offset
    logprobs.scatter_(1, ids, torch.where(scores < 0, scores * penalty, scores / penalty) - offset)


def _apply_token_rules(logprobs: Tensor, outputs: list[tuple[Request, list[int]]], rules: TokenRules) -> None:
    """In place: the bans and forced tokens that depend on a row's tokens, its prompt's too."""
    vocabulary_size, banned = logprobs.shape[1], list[int]()
    for row, (request, tokens) in enumerate(outputs):
        sequence = [*request.prompt, *tokens]
        is_last = len(tokens) == request.params.max_length - 1
        if forced := (is_last and rules.forced_last) or (len(sequence) == 1 and rules.forced_first):
            logprobs[row] = -torch.inf
            logprobs[row].index_fill_(0, to_device(np.array(forced), logprobs.device), 0)
            continue
        ids = [last for *start, last in rules.banned_runs if sequence[len(sequence) - len(start) :] == start]
        ids += () if tokens else rules.banned_first
        banned += [row * vocabulary_size + each for each in ids if each < vocabulary_size]
    _ban(logprobs, np.array(banned, np.int64))
