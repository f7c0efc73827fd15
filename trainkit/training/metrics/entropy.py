"""Measures the entropy of the decoder's attention, on a few tokens and a plain copy of the model."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from trainkit.adapters import attach_frozen
from trainkit.checkpoint.state import TrainingState
from trainkit.comm import Comm
from trainkit.config.checks.model import EntropyLayers
from trainkit.config.sections.training import TrainingConfig
from trainkit.formats.description import ModelDescription
from trainkit.formats.weights import meta_model
from trainkit.kernels.attention import Attend, PackedAttention
from trainkit.kernels.dropout import Dropout
from trainkit.models.transformer import NativeModel
from trainkit.parallel.gathered_weights import GatheredWeights
from trainkit.records import Batch
from trainkit.training.validation import SMALL_MODEL_BYTES, scoring_precision

logger = logging.getLogger(__name__)

PROBE_TOKENS = 512

_COMBINE: dict[str, Callable[[Sequence[float]], float]] = {"mean": fmean, "max": np.max, "min": np.min}


def measures_entropy(training: TrainingConfig, ranks: int, model: NativeModel) -> bool:
    """Unasked, it is not worth gathering a large model at each report. `model` is whole."""
    if training.given("log_attention_entropy"):
        return training.log_attention_entropy
    grid, keeps_base_whole = training.parallel_dims(ranks), training.adapts and training.zero_stage < 3
    size = sum(4 * each.numel() for each in model.parameters() if each.requires_grad or not keeps_base_whole)
    is_divided = training.shards(grid.holders) > 1 or grid.holders < grid.ranks
    if is_divided and size > SMALL_MODEL_BYTES:
        logger.info(
            "Attention entropy is left out, as each report would gather the model from the ranks;"
            " set training.log_attention_entropy: true to have it"
        )
        return False
    return True


class EntropyProbe:
    """All ranks call it. The leader, which has a step's first micro-batch on any layout, alone computes."""

    def __init__(
        self, description: ModelDescription, training: TrainingConfig, state: TrainingState, comm: Comm
    ) -> None:
        self._description = description
        self._sites = EntropyLayers(training, description.architecture).sites
        self._combine = _COMBINE[training.attention_entropy_aggregation]
        self._state = state
        self._training = training
        self._comm = comm

    def __call__(self, batch: Batch) -> dict[str, float]:
        """The leader's keys for a training row, by the weights as they are now."""
        dtype, computing = scoring_precision(self._training, self._state.model.device)
        state, model = self._state, meta_model(self._description, dtype)
        attach_frozen(model, state.frozen, dtype)
        del model.generator, model.estimator  # They are large, and come after all attention.
        loan = GatheredWeights(model, state.layout.local, state.layout, self._comm, dtype, by_block=True)
        with computing:
            figures = {"attention_entropy": self._measure(model, batch)} if self._comm.is_leader else {}
        loan.settle()
        loan.end()
        return figures

    @torch.no_grad()
    def _measure(self, model: NativeModel, batch: Batch) -> float:
        # The run's own model knows the device. The copy may have no weight to tell it by until a block runs.
        feed = self._state.model.inputs(batch_prefix(batch, PROBE_TOKENS))
        watched = {"self": self._watch("self", feed.target.attend)}
        if feed.attend_to_source:
            watched["context"] = self._watch("context", feed.attend_to_source)
        target = replace(feed.target, attend=watched["self"])
        model(replace(feed, target=target, attend_to_source=watched.get("context")))
        return float(self._combine([watched[kind].entropies[layer].item() for kind, layer in self._sites]))

    def _watch(self, kind: str, attention: Attend) -> "_Watched":
        assert isinstance(attention, PackedAttention)
        return _Watched(attention, {layer for own, layer in self._sites if own == kind})


@dataclass
class _Watched:
    """Attends as `attention` does, and notes the entropy of `layers` on the way."""

    attention: PackedAttention
    layers: set[int]
    entropies: dict[int, Tensor] = field(default_factory=dict)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, dropout: Dropout) -> Tensor:
        if layer in self.layers:
            self.entropies[layer] = self.attention.entropy(query, key).mean()
        return self.attention(layer, query, key, value, dropout)


def batch_prefix(batch: Batch, tokens: int) -> Batch:
    """The first sequences that fit in that many tokens a side, or else that many of the first one."""
    sides = [each for each in (batch.target_lengths, batch.source_lengths) if each is not None]
    count = max(1, min(int(np.count_nonzero(np.cumsum(each) <= tokens)) for each in sides))
    target_lengths, *source_lengths = (each[:count].clip(max=tokens) for each in sides)
    inputs, labels = (each[: target_lengths.sum()] for each in (batch.inputs, batch.labels))
    if batch.source is None:
        return Batch(None, None, inputs, labels, target_lengths, count)
    (lengths,) = source_lengths
    return Batch(batch.source[: lengths.sum()], lengths, inputs, labels, target_lengths, count)
