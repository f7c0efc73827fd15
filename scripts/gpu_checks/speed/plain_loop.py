"""What the peers' training steps share: padded batches, autocast, clipping and fused AdamW."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import trainkit
from gpu_checks.cases import Bench
from gpu_checks.speed.workload import Batches, PeerStep
from trainkit.records import IGNORED, Integers

LEARNING_RATE = 1e-4
SummedLoss = Callable[[trainkit.Batch], Tensor]


def padded(bench: Bench, ids: Integers, lengths: Integers, filler: int = 0) -> Tensor:
    rows = pad_sequence(list(torch.from_numpy(ids.astype(np.int64)).split(lengths.tolist())), True, filler)
    return rows.pin_memory().to(bench.device, non_blocking=True) if bench.on_cuda else rows


def is_real(bench: Bench, lengths: Integers) -> Tensor:
    return padded(bench, np.ones(lengths.sum(), np.int64), lengths).bool()


def causal_loss(bench: Bench, model: Callable[..., object]) -> SummedLoss:
    """For a model of `transformers`."""
    one = torch.ones((), device=bench.device)

    def loss(batch: trainkit.Batch) -> Tensor:
        lengths = batch.target_lengths
        labels = padded(bench, batch.labels, lengths, IGNORED)
        return model(
            input_ids=padded(bench, batch.inputs, lengths),
            attention_mask=None if lengths.min() == lengths.max() else is_real(bench, lengths),
            labels=labels,
            shift_labels=labels,  # They are shifted already.
            num_items_in_batch=one,
            use_cache=False,
        ).loss

    return loss


def plain_step(bench: Bench, model: nn.Module, summed_loss: SummedLoss) -> PeerStep:
    trained = [each for each in model.train().parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, LEARNING_RATE, weight_decay=0.0, fused=True)

    def step(batches: Batches) -> tuple[Tensor, Tensor]:
        tokens, total = sum(each.supervised_tokens for each in batches), torch.zeros((), device=bench.device)
        for batch in batches:
            with torch.autocast(bench.device, torch.bfloat16):
                loss = summed_loss(batch) / tokens
            loss.backward()
            total += loss.detach()
        norm = nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return total, norm

    return step


SAME_UPDATE = {
    "optim": "adamw",
    "learning_rate": LEARNING_RATE,
    "weight_decay": 0,
    "max_grad_norm": 1,
    "normalization": "tokens",
}
"""The keys of `training:` that make the update of `plain_step`."""
