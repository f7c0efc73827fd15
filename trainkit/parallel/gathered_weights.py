"""All-gathers the sharded weights into an unsharded model for validation."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.adapters.frozen import Frozen
from trainkit.adapters.layers import LoraLayer
from trainkit.comm import Comm
from trainkit.kernels.device import parameter_owners
from trainkit.parallel.data.apply import blocks_of
from trainkit.parallel.state import ParallelState

_NOTHING = -1


class GatheredWeights:
    """Fills `model`, which is on the meta device, in `dtype` from this rank's `shards` of the weights.

    `frozen` are the weights of an adapter's base that this rank holds in full. They keep their form,
    but for those `widened` to `dtype` once, and not for each product.

    With `by_block`, a block has weights only while it computes. Ranks then score and decode different lines
    for different numbers of passes, so they agree on each block to gather, and serve each other until all
    have called `settle`. Until then they must make no other collective call.
    """

    def __init__(
        self,
        model: nn.Module,
        shards: Mapping[str, Tensor],
        frozen: Frozen,
        layout: ParallelState,
        comm: Comm,
        dtype: torch.dtype,
        *,
        by_block: bool,
        widened: Collection[str] = (),
    ) -> None:
        self._shards = shards
        self._dtype = dtype
        self._layout = layout
        self._comm = comm
        self._frozen = frozen
        self._widened = {*widened, *getattr(model, "uncast", ())}
        self._absent = layout.experts.absent if layout.experts else set()
        names = {parameter: name for name, parameter in model.named_parameters()}
        self._owners = {names[each]: owners for each, owners in parameter_owners(model).items()}
        blocks = blocks_of(model) if by_block else []
        self._block_names = [[names[each] for each in block.parameters()] for block in blocks]
        self._last_served = _NOTHING
        for number, block in enumerate(blocks):
            block.register_forward_pre_hook(lambda *_, number=number: self._serve_until(number))
            block.register_forward_hook(lambda *_, number=number: self._empty(self._block_names[number]))
        in_blocks = {name for each in self._block_names for name in each}
        self._outside_blocks = [name for name in self._owners if name not in in_blocks]
        self._adapters = [each for each in model.modules() if isinstance(each, LoraLayer)]
        self._fill(self._outside_blocks)

    def refill(self, shards: Mapping[str, Tensor]) -> None:
        """Starts again after `end`, which is quicker than building another model."""
        self._shards, self._last_served = shards, _NOTHING
        for each in self._adapters:
            each.forget_gain()
        self._fill(self._outside_blocks)

    def settle(self) -> None:
        if self._block_names:
            self._serve_until(_NOTHING)

    def end(self) -> None:
        """Frees the gathered weights now, whatever still refers to the model."""
        self._empty(self._owners)
        self._shards = {}

    def _serve_until(self, wanted: int) -> None:
        """Sweeps through the blocks that any rank wants, so that each sweep gives each rank a full pass."""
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

    @torch.no_grad()
    def _fill(self, names: Iterable[str]) -> None:
        experts = self._layout.experts
        for name in (each for each in names if each not in self._absent):
            weight = self._full(name)
            for peer, each in (experts.all_gather(name, weight) if experts else {name: weight}).items():
                self._put(peer, nn.Parameter(each, requires_grad=False) if isinstance(each, Tensor) else each)

    def _full(self, name: str) -> Any:
        if (frozen := self._frozen.get(name)) is not None:
            is_cast = len(frozen.shape) == 1 or (name in self._widened and isinstance(frozen, Tensor))
            return frozen.to(self._dtype) if is_cast else frozen
        return self._layout.full_tensor(name, self._shards.get(name)).detach().to(self._dtype)

    def _empty(self, names: Iterable[str]) -> None:
        for name in names:
            self._put(name, None)

    def _put(self, name: str, weight: Any) -> None:
        for owner, attribute in self._owners[name]:
            delattr(owner, attribute)  # A quantized weight cannot take a parameter's place.
            setattr(owner, attribute, weight)
