"""The peak of one forward and backward pass on a rank, above the weights, gradients and optimizer state."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from torch import nn

from trainkit.model.transformer import NativeModel
from trainkit.parallel.stages import Part, Stage
from trainkit.training.memory.layers import BlockCost, LayerCosts, Lengths, is_trained


@dataclass(frozen=True)
class Activations:
    """For the rank that runs `stages`. `model` is whole, and may be on the meta device.

    in_flight: the most passes that may await their backward pass there.
    frees_gradients: whether a step starts without gradients, so that its first pass has their room.
    """

    model: NativeModel
    stages: Sequence[Stage]
    layers: LayerCosts
    in_flight: float
    frees_gradients: bool

    @cached_property
    def blocks(self) -> list[Part]:
        return [part for stage in self.stages for part in stage.parts if part.layer is not None]

    def peaks(self, lengths: Lengths, passes: int) -> NDArray[np.float64]:
        """[blocks + 1]: of one of a step's `passes`, by the number of blocks that are checkpointed."""
        costs, count = self._block_costs(lengths), len(self.blocks)
        rows = [(each.input, each.kept, each.peak) for each in (costs[part.stack] for part in self.blocks)]
        inputs, kept, running = np.reshape(rows, (count, 3)).T * (np.arange(count) >= self._first_trained)
        is_checkpointed = np.arange(count) < np.arange(count + 1)[:, None]
        # The columns are the blocks and then the loss, each at the moment of its backward pass.
        below = np.pad(np.where(is_checkpointed, inputs, kept * self._stays), ((0, 0), (1, 0))).cumsum(1)
        loss = 0 if self.stages[-1].gives else self.layers.loss(self.model.generator, lengths)
        if self.frees_gradients and passes == 1:
            absent = np.cumsum([0, *self._block_gradients])
            running, last = (
                np.append(running, loss - self._table_bytes) - absent,
                self._table_bytes * self._is_tied,
            )
        else:
            # A tied table's gradient from the loss waits for the one from the embedding.
            waiting = self._table_bytes * self._is_tied
            running, last = np.append(running + waiting, loss), waiting + self._table_bytes
        others = below[:, -1] * (min(passes, self.in_flight) - 1)
        return (
            self._around_blocks(lengths, passes)
            + others
            + (below + running).max(1).clip(max(last, self._update_bytes))
        )

    def scoring(self, lengths: Lengths) -> float:
        """A bound for a forward pass without gradients."""
        blocks = (each.peak for each in self._block_costs(lengths).values())
        return max(self.layers.loss(self.model.generator, lengths), *blocks)

    def _block_costs(self, lengths: Lengths) -> dict[str, BlockCost]:
        """A stack's last block stands for all."""
        return {
            name: self.layers.block(getattr(self.model, name).layers[-1], name, config, lengths)
            for name, config in self.model.architecture.stacks.items()
        }

    def _around_blocks(self, lengths: Lengths, passes: int) -> float:
        """The embeddings' masks, the encoder's output with its gradient, and a pipeline's buffers."""
        layers, stacks = self.layers, self.model.architecture.stacks
        values = {name: layers.tokens(lengths.of(name)) * each.hidden_size for name, each in stacks.items()}
        crossing = sum(values[name] for stage in self.stages for name in (*stage.takes, *stage.gives))
        return layers.mask * sum(values.values()) + layers.stored * (
            3 * values.get("encoder", 0) + passes * crossing
        )

    @cached_property
    def _stays(self) -> bool:
        """False where what is kept waits in host memory."""
        is_extreme = self.layers.training.sequence_parallel.memory_optimization == "extreme"
        return not (is_extreme and self.layers.sequence_ranks > 1 and self.layers.device.type != "cpu")

    @cached_property
    def _block_gradients(self) -> list[float]:
        return [self._gradient_bytes(self.model.get_submodule(part.modules[0])) for part in self.blocks]

    @cached_property
    def _first_trained(self) -> int:
        """Blocks below all that is trained keep nothing."""
        first = getattr(self.model, self.stages[0].parts[0].stack)
        if self.stages[0].takes or self._gradient_bytes(first.embeddings):
            return 0
        return next((number for number, each in enumerate(self._block_gradients) if each), len(self.blocks))

    @cached_property
    def _table_bytes(self) -> float:
        table = self.model.decoder.embeddings
        return table.weight.numel() * self.layers.stored * is_trained(table) / self.layers.tensor_ranks

    @cached_property
    def _update_bytes(self) -> float:
        """A 16-bit weight and its gradient are widened for their update."""
        largest = max((each.numel() for each in self.model.parameters() if each.requires_grad), default=0)
        shards = self.layers.training.shards(
            self.layers.training.grid(self.layers.training.world_size).holders
        )
        return 8 * largest / (self.layers.tensor_ranks * shards) * (self.layers.stored < 4)

    @cached_property
    def _is_tied(self) -> bool:
        return (
            self.model.architecture.share_decoder_embeddings
            and len(self.stages[0].gives + self.stages[0].takes) == 0
        )

    def _gradient_bytes(self, module: nn.Module) -> float:
        values = sum(each.numel() for each in module.parameters() if each.requires_grad)
        return values * self.layers.stored / self.layers.tensor_ranks
