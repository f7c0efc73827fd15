"""All-gathers the sharded weights into an unsharded model for validation."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from trainkit.comm import Comm
from trainkit.parallel.data.apply import blocks_of
from trainkit.parallel.state import ParallelState

_NOTHING = -1


class GatheredWeights:
    """Fills `model`, which is on the meta device, in `dtype` from this rank's parts of the weights.

    With `by_block`, a block has weights only while it computes. Ranks then score and decode different lines
    for different numbers of passes, so they agree on each block to gather, and serve each other until all
    have called `settle`. Until then they must make no other collective call.
    """

    def __init__(
        self,
        model: nn.Module,
        parts: Mapping[str, Tensor],
        layout: ParallelState,
        comm: Comm,
        dtype: torch.dtype,
        *,
        by_block: bool,
    ) -> None:
        self._parts = parts
        self._dtype = dtype
        self._layout = layout
        self._comm = comm
        names = {parameter: name for name, parameter in model.named_parameters()}
        self._slots: dict[str, list[tuple[nn.Module, str]]] = {name: [] for name in names.values()}
        for owner in model.modules():
            for attribute, parameter in owner.named_parameters(recurse=False):
                self._slots[names[parameter]].append((owner, attribute))
        blocks = blocks_of(model) if by_block else []
        self._block_names = [[names[each] for each in block.parameters()] for block in blocks]
        self._last_served = _NOTHING
        for number, block in enumerate(blocks):
            block.register_forward_pre_hook(lambda *_, number=number: self._serve_until(number))
            block.register_forward_hook(lambda *_, number=number: self._empty(self._block_names[number]))
        in_blocks = {name for own in self._block_names for name in own}
        self._fill(name for name in self._slots if name not in in_blocks)

    def settle(self) -> None:
        if self._block_names:
            self._serve_until(_NOTHING)

    def end(self) -> None:
        """Frees the gathered weights now, whatever still refers to the model."""
        self._empty(self._slots)

    def _serve_until(self, wanted: int) -> None:
        """Sweeps through the blocks that any rank wants, so each rank gets a whole pass from each sweep."""
        count = len(self._block_names)
        while True:
            ahead = count if wanted == _NOTHING else (wanted - self._last_served - 1) % count
            nearest = -int(self._comm.max(-ahead)[0])
            if nearest == count:
                return
            self._last_served = served = (self._last_served + 1 + nearest) % count
            self._fill(self._block_names[served])
            if served == wanted:
                return
            self._empty(self._block_names[served])

    def _fill(self, names: Iterable[str]) -> None:
        for name in names:
            with torch.no_grad():
                whole = self._layout.full_tensor(name, self._parts.get(name)).detach()
            self._put(name, nn.Parameter(whole.to(self._dtype), requires_grad=False))

    def _empty(self, names: Iterable[str]) -> None:
        for name in names:
            self._put(name, None)

    def _put(self, name: str, weight: nn.Parameter | None) -> None:
        for owner, attribute in self._slots[name]:
            setattr(owner, attribute, weight)
