"""Measures the entropy of the decoder's attention, on a few tokens and an unsharded copy of the model."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from trainkit.checkpoint.state import TrainingState
from trainkit.comm import Comm
from trainkit.config.checks.model import EntropyLayers
from trainkit.config.sections.training import TrainingConfig
from trainkit.formats.description import ModelDescription
from trainkit.formats.weights import meta_model
from trainkit.kernels.attention import Attend, AttendByWindow, PackedAttention
from trainkit.kernels.dropout import Dropout
from trainkit.models.base import Model
from trainkit.models.transformer import NativeModel
from trainkit.parallel.gathered_weights import GatheredWeights
from trainkit.records import Batch
from trainkit.training.validation import scoring_precision
from trainkit.training.views import SMALL_MODEL_BYTES

logger = logging.getLogger(__name__)

PROBE_TOKENS = 512

_COMBINE: dict[str, Callable[[Sequence[float]], float]] = {"mean": fmean, "max": np.max, "min": np.min}


def measures_entropy(training: TrainingConfig, ranks: int, model: Model) -> bool:
    """Whether to measure it. By default, not if each report would all-gather a large (full) `model`."""
    if not isinstance(model, NativeModel):
        return False
    if training.given("log_attention_entropy"):
        return training.log_attention_entropy
    dims = training.parallel_dims(ranks)
    replicates_base = training.adapts and training.zero_stage < 3 and dims.holders == dims.ranks
    size = sum(4 * each.numel() for each in model.parameters() if each.requires_grad or not replicates_base)
    is_sharded = training.shards(dims.holders) > 1 or dims.holders < dims.ranks
    if (is_sharded or training.expert_parallel_size > 1) and size > SMALL_MODEL_BYTES:
        logger.info(
            "Attention entropy is left out, as each report would all-gather the model;"
            " set training.log_attention_entropy: true to have it"
        )
        return False
    return True


@dataclass(frozen=True)
class EntropyProbe:
    """All ranks call it. Only the leader computes, as it has a step's first micro-batch on any layout."""

    description: ModelDescription
    training: TrainingConfig
    state: TrainingState
    comm: Comm

    def __call__(self, batch: Batch) -> dict[str, float]:
        """The keys for the leader's training row, measured with the current weights."""
        dtype, autocast = scoring_precision(self.training, self.state.model.device)
        state, model = self.state, meta_model(self.description, dtype)
        assert isinstance(model, NativeModel)
        del model.generator, model.estimator  # They are large, and come after all attention.
        weights = GatheredWeights(
            model, state.layout.local, state.frozen, state.layout, self.comm, dtype, by_block=True
        )
        with autocast:
            figures = {"attention_entropy": self._measure(model, batch)} if self.comm.is_leader else {}
        weights.settle()
        weights.end()
        return figures

    @torch.no_grad()
    def _measure(self, model: NativeModel, batch: Batch) -> float:
        # The copy may have no weight on the device until a block runs, so the run's model makes the inputs.
        inputs = self.state.model.inputs(batch_prefix(batch, PROBE_TOKENS))
        sites = EntropyLayers(self.training, self.description.architecture).sites
        entropies: dict[tuple[str, int], Tensor] = {}

        def recording(kind: str, attention: Attend) -> Attend:
            def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, dropout: Dropout) -> Tensor:
                if (kind, layer) in sites:
                    packed = attention.of(layer) if isinstance(attention, AttendByWindow) else attention
                    assert isinstance(packed, PackedAttention)
                    entropies[kind, layer] = packed.entropy(query, key).mean()
                return attention(layer, query, key, value, dropout)

            return attend

        target = replace(inputs.target, attend=recording("self", inputs.target.attend))
        attend_to_source = inputs.attend_to_source and recording("context", inputs.attend_to_source)
        model(replace(inputs, target=target, attend_to_source=attend_to_source))
        combine = _COMBINE[self.training.attention_entropy_aggregation]
        return float(combine([entropies[site].item() for site in sites]))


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
