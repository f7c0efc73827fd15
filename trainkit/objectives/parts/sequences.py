"""A batch's sequences one by one: their prompts and replies, and their log-probabilities."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainkit.kernels.device import to_device
from trainkit.models.base import Model
from trainkit.records import IGNORED, Batch, token_counts
from trainkit.seeds import derive_seed


@dataclass(frozen=True)
class Exchange:
    """One sequence. `prompt` is all that the decoder reads before it writes the `reply`."""

    source: list[int] | None
    prompt: list[int]
    reply: list[int]
    extra: dict[str, Any]

    @property
    def key(self) -> int:
        """A hash of its tokens, which no division of a step changes."""
        return derive_seed(*(self.source or ()), "|", *self.prompt, "|", *self.reply)


def exchanges_of(batch: Batch) -> list[Exchange]:
    """A filler has none. A reply reaches from the first supervised token to the last."""
    if not batch.supervised_tokens:
        return []
    ends, found = np.cumsum(batch.target_lengths)[:-1], []
    sources: Sequence[Any] = [None] * len(batch.target_lengths)
    if batch.source is not None and batch.source_lengths is not None:
        sources = [each.tolist() for each in np.split(batch.source, np.cumsum(batch.source_lengths)[:-1])]
    sides = np.split(batch.inputs, ends), np.split(batch.labels, ends), sources, batch.by_sequence["extra"]
    for inputs, labels, source, extra in zip(*sides, strict=True):
        first, last = np.flatnonzero(labels != IGNORED)[[0, -1]]
        reply = [*inputs[first + 1 : last + 1].tolist(), int(labels[last])]
        found.append(Exchange(source, inputs[: first + 1].tolist(), reply, extra))
    return found


def batch_of(exchanges: Sequence[Exchange]) -> Batch:
    inputs = [[*each.prompt, *each.reply[:-1]] for each in exchanges]
    labels = [[IGNORED] * (len(each.prompt) - 1) + each.reply for each in exchanges]
    return Batch.of(inputs, labels, [each.source for each in exchanges if each.source] or None)


def sums_by_sequence(values: Tensor, batch: Batch) -> Tensor:
    """[supervised tokens] -> [sequences]"""
    counts = token_counts(batch, "supervised")
    owners = to_device(np.arange(len(counts)).repeat(counts), values.device)
    return values.new_zeros(len(counts)).index_add(0, owners, values)


def reply_lengths(batch: Batch, device: torch.device) -> Tensor:
    """[sequences], and 1 for a filler's."""
    return to_device(token_counts(batch, "supervised").clip(1).astype(np.float32), device)


@torch.no_grad()
def token_logprobs(
    model: Model, batch: Batch, divide: Callable[[Batch], Iterable[Batch]], temperature: float = 1.0
) -> NDArray[np.float32]:
    """[target tokens], on the host, and 0 where there is no label."""
    logprobs = np.zeros(len(batch.labels), np.float32)
    if batch.supervised_tokens:
        head = replace(model.lm_head, temperature=temperature)
        parts = [head.token_logprobs(model(each), each.labels)[0] for each in divide(batch)]
        logprobs[batch.labels != IGNORED] = torch.cat(parts).float().cpu().numpy()
    return logprobs


def sequence_logprobs(
    model: Model, batch: Batch, divide: Callable[[Batch], Iterable[Batch]]
) -> NDArray[np.float32]:
    """[sequences]. They are summed as the loss sums them, so that equal weights give a ratio of just 1."""
    logprobs = token_logprobs(model, batch, divide)[batch.labels != IGNORED]
    return sums_by_sequence(torch.from_numpy(logprobs), batch).numpy()


def with_values(batch: Batch, **by_sequence: NDArray[Any]) -> Batch:
    return replace(batch, by_sequence={**batch.by_sequence, **by_sequence})
