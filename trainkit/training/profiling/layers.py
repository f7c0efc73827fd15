"""Puts clocks into a model from outside, so that a model without profiling has no trace of them."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd import Variable

from trainkit.model.transformer import NativeModel, Stack
from trainkit.parallel.phases import OTHER, PhaseTimer, RunningPhaseTimer

DIRECTIONS = ("forward", "backward")


def time_embeddings(model: NativeModel, clock: PhaseTimer) -> None:
    def timed(embed: Callable[..., Tensor], *arguments: Any) -> Tensor:
        with clock.phase("embedding"):
            return embed(*arguments)

    for _, stack in _stacks(model):
        stack.embed = partial(timed, stack.embed)  # type: ignore[method-assign]


def time_layers(model: NativeModel, clock: RunningPhaseTimer) -> None:
    """`clock` gets phases such as "decoder.layers.2 backward", for the blocks that this rank has."""

    def enter_backward(name: str, _gradient: Tensor) -> None:
        clock.switch(f"{name} backward")
        # Above frozen embeddings no gradient leaves the first block, and the pass simply ends there.
        Variable._execution_engine.queue_callback(lambda: clock.switch(OTHER))

    def timed(name: str, forward: Callable[..., Tensor], hidden: Tensor, *others: Any) -> Tensor:
        # A view of its own tells when the gradient leaves this block, whatever else reads `hidden`.
        hidden = hidden.view_as(hidden)
        with clock.phase(f"{name} forward"):
            output = forward(hidden, *others)
        if output.requires_grad:
            output.register_hook(partial(enter_backward, name))
        if hidden.requires_grad:
            hidden.register_hook(lambda _: clock.switch(OTHER))
        return output

    for path, stack in _stacks(model):
        for number, block in enumerate(stack.layers):
            if block is not None:
                block.forward = partial(timed, f"{path}.layers.{number}", block.forward)


def _stacks(model: NativeModel) -> list[tuple[str, Stack]]:
    return [(name, getattr(model, name)) for name in model.architecture.stacks]
