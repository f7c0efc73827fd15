"""Beam search. Each line has its own limit and its own end, so its neighbours change nothing.

The device picks each line's few best continuations. The host fetches those, in its one wait of a step.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from trainkit.generation.decode_batch import DecodeBatch, Request, compaction_order, to_host
from trainkit.generation.logits import Hypothesis, LogitsProcessor
from trainkit.kernels.device import to_device
from trainkit.models.transformer import NativeModel

_LARGEST_BLOCK = 160


def beam_search(
    model: NativeModel, requests: Sequence[Request], rules: LogitsProcessor
) -> list[list[Hypothesis]]:
    """Up to `n_best` hypotheses for each request, the best first."""
    beam, device = rules.config.beam_size, model.device
    decode_batch, end_ids = DecodeBatch(model, requests), torch.tensor(rules.end_ids)
    vocabulary_size = decode_batch.log_probabilities.shape[1]
    finished: list[list[Hypothesis]] = [[] for _ in requests]
    open_lines = list(range(len(requests)))
    scores = torch.zeros(len(requests), 1)  # [open lines, width]
    history = torch.zeros(len(requests), 0, dtype=torch.int64)  # [open lines x width, length]
    while True:
        length, lines = history.shape[1] + 1, len(scores)
        if rules.steering.acts:
            own = [requests[line] for line in open_lines for _ in range(scores.shape[1])]
            rules.steering.apply(decode_batch.log_probabilities, own, history, None)
        choices, totals = to_host(
            *_best_continuations(
                rules.restrict(decode_batch.log_probabilities, history),
                to_device(scores.numpy(), device),
                # Each row can end here once for each end token, which leaves a full beam to go on with.
                (1 + len(end_ids)) * beam,
            )
        )
        parents, tokens = choices // vocabulary_size, choices % vocabulary_size
        at_limit = torch.tensor([length >= requests[line].limit for line in open_lines])
        ends = torch.isin(tokens, end_ids) | at_limit[:, None]
        if rules.config.stop_strings:
            candidates = torch.cat([history[parents], tokens[:, :, None]], dim=2).tolist()
            ends |= torch.tensor([list(map(rules.says_stop, each)) for each in candidates])

        places, ranks = (ends & totals.isfinite())[:, :beam].nonzero(as_tuple=True)
        ended = torch.cat([history[parents[places, ranks]], tokens[places, ranks, None]], dim=1)
        for place, ids, total in zip(
            places.tolist(), ended.tolist(), totals[places, ranks].tolist(), strict=True
        ):
            line = open_lines[place]
            finished[line].append(rules.hypothesis(ids, total, requests[line].limit))

        scores, ranks = totals.masked_fill(ends, -torch.inf).topk(min(beam, totals.shape[1]))
        leaders = (scores[:, 0] / rules.penalty(length)).tolist()
        for place in np.flatnonzero(np.isnan(totals.numpy()[:, 0])):
            # The model has overflowed. What ended earlier must not pass for this line's best.
            finished[open_lines[place]], leaders[place] = [Hypothesis([], torch.nan)], -torch.inf
        going = [
            place
            for place, line in enumerate(open_lines)
            if not _is_settled(finished[line], leaders[place], rules)
        ]
        if not going:
            return [_best_first(own)[: rules.config.n_best] for own in finished]
        going = compaction_order(going)
        kept = torch.tensor(going)
        parents, tokens = (each.gather(1, ranks)[kept].flatten() for each in (parents, tokens))
        scores, history = scores[kept], torch.cat([history[parents], tokens[:, None]], dim=1)
        decode_batch.advance(tokens.numpy(), parents.numpy(), np.array(going) if len(going) < lines else None)
        open_lines = [open_lines[place] for place in going]


def _best_continuations(log_probabilities: Tensor, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each line's best flat indices into `log_probabilities`, and their totals: [lines, up to `count`].

    log_probabilities: [lines x width, vocabulary]. scores: [lines, width]. The `count` best lie in as many
    blocks of tokens, those with the highest maxima, and maxima are ten times as fast to find as a ranking.
    """
    (lines, width), vocabulary_size = scores.shape, log_probabilities.shape[1]
    size = next(each for each in range(_LARGEST_BLOCK, 0, -1) if vocabulary_size % each == 0)
    blocks, in_row = log_probabilities.reshape(-1, size), vocabulary_size // size
    maxima = (blocks.amax(1).view(lines, width, in_row) + scores[:, :, None]).flatten(1)
    chosen = maxima.topk(min(count, width * in_row)).indices
    chosen += torch.arange(lines, device=chosen.device)[:, None] * (width * in_row)
    candidates = (blocks[chosen] + scores.flatten()[chosen // in_row, None]).flatten(1)
    totals, places = candidates.topk(min(count, candidates.shape[1]))
    return chosen.gather(1, places // size) * size + places % size, totals


def _is_settled(finished: list[Hypothesis], leader: float, rules: LogitsProcessor) -> bool:
    """Whether a line has nothing open, or a beam of results whose best is ahead of all that is open.

    `n_best` has no say, or asking for more results could change the first.
    """
    if leader == -torch.inf:
        return True
    return len(finished) >= rules.config.beam_size and max(each.score for each in finished) >= leader


def _best_first(hypotheses: list[Hypothesis]) -> list[Hypothesis]:
    return sorted(hypotheses, key=lambda each: -each.score)
