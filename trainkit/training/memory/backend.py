"""The activations of a model on the `transformers` back end, as far as they can be known from outside."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from trainkit.models.base import Model
from trainkit.training.memory.activations import LayerCosts, Lengths

# Any block keeps at least this many values for each of its input's: in its norms, attention and MLP.
_LEAST_KEPT = 8


@dataclass(frozen=True)
class BackendActivations:
    """A lower bound. The loss is counted exactly, but not padding, nor all that transformers' layers keep."""

    model: Model
    layers: LayerCosts

    @cached_property
    def blocks(self) -> list[object]:
        return list(self.model.blocks())

    def peaks(self, lengths: Lengths, passes: int) -> NDArray[np.float64]:
        """[blocks + 1]: of one pass, by the number of blocks that are checkpointed."""
        count, (stream, kept) = len(self.blocks), self._block_bytes(lengths)
        is_all = "block" in self.layers.training.use_ckpting
        checkpointed = np.full(count + 1, count) if is_all else np.arange(count + 1)
        return checkpointed * stream + (count - checkpointed) * kept + self.scoring(lengths)

    def scoring(self, lengths: Lengths) -> float:
        loss = self.layers.loss(self.model.get_submodule("generator"), lengths)  # type: ignore[arg-type]
        return max(loss, self._block_bytes(lengths)[1])

    def _block_bytes(self, lengths: Lengths) -> tuple[float, float]:
        """A block's input, and what it keeps. Either stack's blocks count as the mean of both."""
        stacks = self.model.architecture.stacks
        values = float(np.mean([lengths.of(name).sum() * each.hidden_size for name, each in stacks.items()]))
        return values * self.layers.stored, values * _LEAST_KEPT * self.layers.computed
