"""Greedy and sampled decoding: one row for each output. The host waits once a step, for the tokens."""

from collections.abc import Sequence
from random import Random

import numpy as np
import torch
from torch import Tensor

from trainkit.config.sections.inference import InferenceConfig
from trainkit.generation.decode_batch import DecodeBatch, Request, compaction_order, to_host
from trainkit.generation.logits import Hypothesis, LogitsProcessor
from trainkit.kernels.device import to_device
from trainkit.models.transformer import NativeModel
from trainkit.seeds import derive_seed


def sample(model: NativeModel, requests: Sequence[Request], rules: LogitsProcessor) -> list[list[Hypothesis]]:
    """`n_best` draws for each request. A draw is seeded by its line's content, not by its place."""
    config, device = rules.config, model.device
    rows = [request for request in requests for _ in range(config.n_best)]
    generators = [
        Random(
            derive_seed(
                config.seed,
                row % config.n_best + request.repeat * config.n_best,
                *request.source,
                "|",
                *request.prefix,
            )
        )
        for row, request in enumerate(rows)
    ]
    decode_batch = DecodeBatch(model, rows, keeps_normalizers=config.repetition_penalty != 1)
    results: dict[int, Hypothesis] = {}
    open_rows = list(range(len(rows)))
    scores = torch.zeros(len(rows))
    history = torch.zeros(len(rows), 0, dtype=torch.int64)
    while True:
        if rules.steering.acts:
            own = [rows[row] for row in open_rows]
            rules.steering.apply(decode_batch.log_probabilities, own, history, decode_batch.normalizers)
        allowed = rules.restrict(decode_batch.log_probabilities, history)
        if config.strategy == "greedy":
            tokens = allowed.argmax(1, keepdim=True)
        else:
            draws = np.array([[generators[row].random()] for row in open_rows], np.float32)
            tokens = _draw(_sampling_weights(allowed, config), to_device(draws, device))
        tokens, gains = to_host(tokens, allowed.gather(1, tokens))
        scores, history = scores + gains[:, 0], torch.cat([history, tokens], dim=1)
        going = []
        for place, (row, token) in enumerate(zip(open_rows, tokens[:, 0].tolist(), strict=True)):
            is_over = token in rules.end_ids or history.shape[1] >= rows[row].limit
            if is_over or (config.stop_strings and rules.says_stop(history[place].tolist())):
                results[row] = rules.hypothesis(
                    history[place].tolist(), scores[place].item(), rows[row].limit
                )
            else:
                going.append(place)
        if not going:
            starts = range(0, len(rows), config.n_best)
            return [[results[start + draw] for draw in range(config.n_best)] for start in starts]
        going = compaction_order(going)
        kept = np.array(going) if len(going) < len(open_rows) else None
        if kept is not None:
            scores, history, open_rows = scores[kept], history[kept], [open_rows[place] for place in going]
        decode_batch.advance(history[:, -1].contiguous().numpy(), kept, kept)


def _sampling_weights(log_probabilities: Tensor, config: InferenceConfig) -> Tensor:
    """[rows, vocabulary] -> the same: temperature, top-k, top-p, min-p. Rows need not sum to 1."""
    logits = (log_probabilities - log_probabilities.amax(1, keepdim=True)) / max(config.temperature, 1e-30)
    if 0 < config.top_k < logits.shape[1]:
        logits = logits.masked_fill(logits < logits.topk(config.top_k).values[:, -1:], -torch.inf)
    weights = logits.softmax(1)
    if 0 < config.top_p < 1:
        ranked, order = weights.sort(dim=1, descending=True, stable=True)
        weights = weights.scatter(1, order, ranked.masked_fill(ranked.cumsum(1) - ranked >= config.top_p, 0))
    if config.min_p:
        weights = weights.masked_fill(weights < config.min_p * weights.amax(1, keepdim=True), 0)
    return weights


def _draw(weights: Tensor, draws: Tensor) -> Tensor:
    """weights: [rows, vocabulary]. draws: [rows, 1], uniform in [0, 1). Returns tokens as [rows, 1]."""
    cumulative = weights.cumsum(1)
    # The factor keeps a draw that rounded up to 1 below the total, and so on a token that has weight.
    tokens = torch.searchsorted(cumulative, draws * cumulative[:, -1:] * (1 - 2**-22), right=True)
    return tokens.clamp_(max=weights.shape[1] - 1)  # A row of NaN would draw past its end.
