"""Gives a model on the meta device its weights, a block at a time, so that it need not fit in memory."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from trainkit.kernels.device import parameter_owners
from trainkit.models.hf.model import HFModel


class StreamedWeights:
    """If `streams`, a block has weights only while it computes. `read` gives a weight by its name."""

    def __init__(self, model: HFModel, read: Callable[[str], Tensor], *, streams: bool) -> None:
        self._read = read
        self._owners = owners = parameter_owners(model)
        self._names = {each: name for name, each in model.named_parameters()}
        self._loaded: dict[nn.Parameter, tuple[Tensor, int]] = {}
        self._changed: list[nn.Parameter] = []
        self._versions = {each: each._version for each in owners}
        streamed: set[nn.Parameter] = set()
        for block in model.blocks() if streams else ():
            streamed.update(own := [each for each in block.parameters() if len(owners[each]) == 1])
            block.register_forward_pre_hook(partial(self._load, own))
            block.register_forward_hook(partial(self._free, own))
        self._load([each for each in owners if each not in streamed])

    def first_changed(self) -> str | None:
        """The name of a weight that the model has written to."""
        # One that is changed outside of its block is still on the meta device then.
        touched = (each for each, version in self._versions.items() if each._version != version)
        changed = (*self._changed, *filter(self._has_changed, self._loaded), *touched)
        return self._names[changed[0]] if changed else None

    def _has_changed(self, parameter: nn.Parameter) -> bool:
        values, version = self._loaded[parameter]
        return values._version != version and not values.equal(self._read(self._names[parameter]))

    def _load(self, parameters: Sequence[nn.Parameter], *_: Any) -> None:
        for each in parameters:
            values = self._read(self._names[each])
            self._put(each, values := nn.Parameter(values, values.requires_grad))
            self._loaded[each] = values, values._version

    def _free(self, parameters: Sequence[nn.Parameter], *_: Any) -> None:
        for each in parameters:
            self._changed += [each] if self._has_changed(each) else []
            del self._loaded[each]
            self._put(each, each)

    def _put(self, parameter: nn.Parameter, values: nn.Parameter) -> None:
        for owner, attribute in self._owners[parameter]:
            setattr(owner, attribute, values)
