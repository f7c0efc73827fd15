"""Beam search."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainkit.generation.request import Completion, Delta
from trainkit.generation.search import RequestState, Search
from trainkit.kernels.device import to_device

_LARGEST_BLOCK = 160


class BeamSearch(Search):
    """The device picks each request's few best continuations, and the host ranks those.

    Each request has its limit and its end to itself, so its neighbours change nothing.
    """

    def propose(self, logits: Tensor) -> list[Tensor]:
        """Each candidate's parent row, token, log-probability and total: all [requests, candidates]."""
        logprobs, vocabulary_size = self._process_logits(logits), logits.shape[1]
        scores = to_device(self._scores.reshape(len(self.states), -1), logprobs.device)
        # Each row can end here once for each end token, which leaves a full beam to go on with.
        count = (1 + len(self._end_ids)) * self._params.beam_size
        choices, totals = _best_continuations(logprobs, scores, count)
        return [choices // vocabulary_size, choices % vocabulary_size, logprobs.take(choices), totals]

    def accept(self, proposal: list[NDArray[Any]], *, streams: bool) -> list[Delta]:
        parents, tokens, logprobs, totals = proposal
        beam_size = self._params.beam_size
        ends = self._ends(parents, tokens)
        indices, ranks = (ends & np.isfinite(totals))[:, :beam_size].nonzero()
        ended = (each[indices, ranks].tolist() for each in proposal)
        for index, *candidate in zip(indices.tolist(), *ended, strict=True):
            self.states[index].finished.append(self._complete(*candidate))

        # A tiny vocabulary offers too few candidates at first, so hypotheses of -inf fill the beam.
        open_totals = np.full((len(totals), max(beam_size, totals.shape[1])), -np.inf, totals.dtype)
        open_totals[:, : totals.shape[1]] = np.where(ends, -np.inf, totals)
        scores, ranks = (each.numpy() for each in torch.from_numpy(open_totals).topk(beam_size))
        best = np.arange(len(totals))[:, None], np.minimum(ranks, totals.shape[1] - 1)

        divisors = [self._params.length_divisor(length + 1) for length in self._lengths.tolist()]
        leaders = scores[:, 0] / np.array(divisors, scores.dtype)
        for index in np.flatnonzero(np.isnan(totals[:, 0])):
            # The model has overflowed. What ended earlier must not pass for this request's best.
            self.states[index].finished, leaders[index] = [Completion([], [], np.nan, "stop")], -np.inf
        done = np.array(list(map(self._is_done, self.states, leaders.tolist())))
        deltas = [self._result(self.states[index]) for index in np.flatnonzero(done)]
        kept = self.keep(~done, parents[best])
        self._append(tokens[best][kept], logprobs[best][kept], scores[kept])
        return deltas

    def _is_done(self, state: RequestState, leader: float) -> bool:
        """Whether nothing is open, or a full beam has finished and its best is ahead of the open `leader`.

        `n_best` has no say, or asking for more results could change the first.
        """
        is_full = len(state.finished) >= self._params.beam_size
        return leader == -np.inf or (is_full and max(each.score for each in state.finished) >= leader)

    def _result(self, state: RequestState) -> Delta:
        ranked = sorted(state.finished, key=lambda each: -each.score)[: self._params.n_best]
        best = replace(ranked[0], runners_up=ranked[1:]) if ranked else Completion([], [], -np.inf, "stop")
        return Delta(state.id, best.tokens, best.logprobs, best)


def _best_continuations(logprobs: Tensor, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each request's best flat indices into `logprobs`, and their totals: [requests, up to `count`].

    logprobs: [requests x width, vocabulary]. scores: [requests, width]. The `count` best lie in as many
    blocks of tokens, those with the highest maxima, and maxima are ten times as fast to find as a ranking.
    """
    (requests, width), vocabulary_size = scores.shape, logprobs.shape[1]
    size = next(each for each in range(_LARGEST_BLOCK, 0, -1) if vocabulary_size % each == 0)
    blocks, in_row = logprobs.reshape(-1, size), vocabulary_size // size
    maxima = (blocks.amax(1).view(requests, width, in_row) + scores[:, :, None]).flatten(1)
    chosen = maxima.topk(min(count, width * in_row)).indices
    chosen += torch.arange(requests, device=chosen.device)[:, None] * (width * in_row)
    candidates = (blocks[chosen] + scores.flatten()[chosen // in_row, None]).flatten(1)
    totals, places = candidates.topk(min(count, candidates.shape[1]))
    return chosen.gather(1, places // size) * size + places % size, totals
