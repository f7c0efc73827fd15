"""The log-probabilities of continuations, in flat batches that read a shared context once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from trainkit.config.sections.inference import InferenceConfig
from trainkit.console import progress_bar
from trainkit.kernels.device import at_least_fp32
from trainkit.models.base import Model
from trainkit.models.shared_prefixes import begin_alike
from trainkit.records import Batch, Integers, common_length

# The tokens that a batch computes. More would only leave a CPU's caches.
_CPU_TOKENS, _ACCELERATOR_TOKENS = 1024, 8192
# Attention gets a copy of a shared token for each sequence, and some models share nothing.
_MOST_COPIES = 5
_LOGITS_AT_ONCE = 2**23


@dataclass(frozen=True)
class Continuation:
    """The model reads `inputs`, and its last positions are scored on `labels`."""

    inputs: Integers
    labels: Integers

    @classmethod
    def of(cls, context: Sequence[int], labels: Sequence[int], context_length: int) -> "Continuation":
        """A context that is too long loses its start."""
        return cls(np.array([*context, *labels[:-1]][-context_length:], np.int32), np.array(labels))


@torch.no_grad()
def score(
    model: Model, continuations: Sequence[Continuation], config: InferenceConfig
) -> list[tuple[float, bool]]:
    """For each: the log-probability of its labels, and whether greedy decoding would write them."""
    # Choices of one token have the same inputs, and sorting makes neighbours of those that begin alike.
    by_inputs: dict[bytes, list[int]] = {}
    for number, each in enumerate(continuations):
        by_inputs.setdefault(each.inputs.tobytes(), []).append(number)
    groups = [by_inputs[key] for key in sorted(by_inputs)]
    sequences = [continuations[group[0]].inputs for group in groups]
    results: dict[int, tuple[float, bool]] = {}
    with progress_bar("Scoring", len(continuations)) as advance:
        for part in _batches(sequences, config, model.device):
            ends = np.cumsum([len(each) for each in sequences[part]])
            scored = [
                (number, end) for group, end in zip(groups[part], ends, strict=True) for number in group
            ]
            labels = [continuations[number].labels for number, _ in scored]
            places = [np.arange(end - len(each), end) for (_, end), each in zip(scored, labels, strict=True)]
            logprobs, is_greedy = _token_scores(
                model, _hidden_states(model, sequences[part]), np.concatenate(places), np.concatenate(labels)
            )
            starts = np.cumsum([0, *map(len, labels[:-1])])
            sums = np.add.reduceat(logprobs.numpy(), starts, dtype=np.float64).tolist()
            all_greedy = np.logical_and.reduceat(is_greedy.numpy(), starts).tolist()
            results.update(
                zip((number for number, _ in scored), zip(sums, all_greedy, strict=True), strict=True)
            )
            advance(len(scored))
    return [results[number] for number in range(len(continuations))]


def _batches(sequences: Sequence[Integers], config: InferenceConfig, device: torch.device) -> Iterator[slice]:
    """A sequence over the budget goes alone."""
    budget = _CPU_TOKENS if device.type == "cpu" else _ACCELERATOR_TOKENS
    start = computed = total = 0
    for number, ids in enumerate(sequences):
        size = 1 if config.batch_unit == "sents" else len(ids)
        new = len(ids) - (common_length(sequences[number - 1], ids) if number else 0)
        if config.given("batch_size"):
            is_full = total + size > config.batch_size
        else:
            # A choice stays with the others of its question, or the next batch would read that again.
            may_part = 2 * new > len(ids)
            is_full = (may_part and computed + new > budget) or total + size > _MOST_COPIES * max(
                budget, size
            )
        if total and is_full:
            yield slice(start, number)
            start, computed, total, new = number, 0, 0, len(ids)
        computed, total = computed + new, total + size
    if total:
        yield slice(start, len(sequences))


def _hidden_states(model: Model, sequences: Sequence[Integers]) -> Tensor:
    ids = np.concatenate(sequences)
    batch = Batch(None, None, ids, ids, np.array([len(each) for each in sequences]), len(sequences))
    hidden: Tensor = model(replace(batch, shares_prefixes=begin_alike(batch)))
    return hidden


def _token_scores(model: Model, hidden: Tensor, places: Integers, labels: Integers) -> tuple[Tensor, Tensor]:
    """On the host, as [labels]: each one's log-probability at its place, and whether it is the likeliest.

    A place is projected once, however many labels it has. `LMHead.token_logprobs` would not tell which
    labels are the likeliest, nor use a packed weight.
    """
    head = model.lm_head
    distinct, rows = np.unique(places, return_inverse=True)
    step = max(_LOGITS_AT_ONCE // head.layer.weight.shape[0], 1)
    owners, logprobs, is_greedy = [], [], []
    for start in range(0, len(distinct), step):
        logits = head.logits(hidden[model.ids(distinct[start : start + step])])
        logits = logits.to(at_least_fp32(logits.dtype))
        owners.append(within := np.flatnonzero((rows >= start) & (rows < start + step)))
        row, label = model.ids(rows[within] - start), model.ids(labels[within])
        best, likeliest = logits.max(1)
        at_label = logits[row, label] - best[row]
        # In place, as a second tensor of this size costs more than the arithmetic.
        logprobs.append(at_label - logits.sub_(best[:, None]).exp_().sum(1).log_()[row])
        is_greedy.append(likeliest[row] == label)
    order = torch.from_numpy(np.concatenate(owners).argsort())
    return torch.cat(logprobs).cpu()[order], torch.cat(is_greedy).cpu()[order]
