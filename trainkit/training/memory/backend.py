"""The activations of a model on the `transformers` back end, from a trial of its blocks."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from trainkit.config.checks.backend import changed_rates
from trainkit.models.hf.model import HFModel
from trainkit.models.hf.rows import Rows, passes_of
from trainkit.models.hf.saved import SavedBytes, measure
from trainkit.training.memory.activations import LayerCosts, Lengths

# What a block's backward pass needs for a moment, as a share of what it has saved.
_SCRATCH = 0.6


@dataclass(frozen=True)
class BackendActivations:
    """`model` has its adapters. `context` is the length of the longest sequence."""

    model: HFModel
    layers: LayerCosts
    context: int

    @cached_property
    def blocks(self) -> list[object]:
        return list(self.model.blocks())

    @cached_property
    def saved(self) -> SavedBytes:
        training, architecture = self.layers.training, self.model.architecture
        size = self.model.generator.out_features
        plain = HFModel(architecture, size, changed_rates(training, architecture))
        # An adapter saves its layer's input, as a trained weight does.
        frozen = plain.uncast if training.adapts else plain.constants
        dtype = training.torch_compute_dtype
        return measure(plain, lambda name: name not in frozen, dtype, self.layers.device, self.context)

    def peaks(self, lengths: Lengths, passes: int) -> NDArray[np.float64]:
        """[blocks + 1]: of one pass, by the number of blocks that are checkpointed."""
        peaks = np.max([self._peaks(each) for each in self._calls(lengths)], axis=0)
        return np.full_like(peaks, peaks[-1]) if "block" in self.layers.training.use_ckpting else peaks

    def scoring(self, lengths: Lengths) -> float:
        return max(max(self._loss(each), self._kept(each)[1].max(initial=0)) for each in self._calls(lengths))

    def _calls(self, lengths: Lengths) -> list[Lengths]:
        """Each call of the model has a backward pass of its own."""
        return [
            lengths[each]
            for each in passes_of(lengths.source, lengths.target, self.model.probed.batching, lengths.group)
        ]

    def _peaks(self, lengths: Lengths) -> NDArray[np.float64]:
        inputs, kept = self._kept(lengths)
        largest, stored = kept.max(initial=0), np.cumsum([0, *inputs])
        at_loss = stored + kept.sum() - np.cumsum([0, *kept]) + max(self._loss(lengths), _SCRATCH * largest)
        return np.maximum(at_loss, stored + (1 + _SCRATCH) * largest)

    def _loss(self, lengths: Lengths) -> float:
        head = self.model.generator
        # Its own head's full logits, their log-probabilities, and the gradients of both.
        logits = 16 * int(lengths.target.sum()) * head.out_features
        return self.layers.loss(self.model.lm_head, lengths) + logits * self.model.probed.has_own_head

    def _kept(self, lengths: Lengths) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """[blocks] each: their inputs, and all that they save."""
        layers, saved, packs = self.layers, self.saved, self.model.probed.batching == "packed"
        hidden = self.model.architecture.decoder.hidden_size
        layout = Rows.of(lengths.target, packs=packs)
        rows, target = layout.shape
        source = 0 if lengths.source is None else int(lengths.source.max())
        inputs = np.where(saved.in_encoder, source, target) * hidden * layers.stored
        # The trial's source was as long as its target. A longer one has more keys and values.
        crossed = 2 * max(0, source - target) * hidden * layers.computed
        kept = np.where(saved.in_encoder, saved.of_row(source), saved.of_row(target) + crossed)
        kept += layout.is_packed * target**2 * layers.computed  # Attention's mask.
        is_cast = layers.computed < layers.stored and not layers.training.adapts
        return rows * inputs.astype(float), rows * kept + saved.casts * is_cast
