"""Limits the time and memory of a chat template, which is untrusted code that comes with a model."""

from collections.abc import Iterator, Sized
from dataclasses import dataclass
from typing import Any

from jinja2 import nodes, pass_context, sandbox
from jinja2.runtime import Context

BUDGET = "trainkit budget"
"""The name of a rendering's `Budget`. No template can spell it."""

MAX_STEPS = 2_000_000
MAX_CHARACTERS = 2**26
_STEPS_IN_A_CALL = 4


@dataclass
class Budget:
    steps: int = 0
    written: int = 0

    def spend(self, steps: int) -> None:
        self.steps += steps
        if self.steps > MAX_STEPS:
            raise ValueError(f"it takes over {MAX_STEPS:,} steps")


class MeteredEnvironment(sandbox.ImmutableSandboxedEnvironment):
    """A sandbox that charges calls and arithmetic to the `Budget`, for `metered` templates."""

    intercepted_binops = frozenset(["*", "**"])

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.filters |= {"_looped": _looped, "_kept": _kept, "_written": _written}

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        context[BUDGET].spend(_STEPS_IN_A_CALL)
        return _kept(super().call(context, function, *arguments, **keywords))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        for part, times in ((left, right), (right, left)):
            if isinstance(times, int) and isinstance(part, Sized):
                _check_room(len(part) * times)
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * (right if operator == "**" else 1)
            _check_room(1024 * bits)  # Arithmetic on long numbers is slow.
        return super().call_binop(context, operator, left, right)


def metered(template: nodes.Template) -> nodes.Template:
    """Counts what each loop goes over and each statement writes, and checks what each assignment keeps."""

    def through(name: str, value: Any) -> nodes.Filter:
        return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno)

    for loop in list(template.find_all(nodes.For)):
        loop.iter = through("_looped", loop.iter)
    for assignment in list(template.find_all(nodes.Assign)):
        assignment.node = through("_kept", assignment.node)
    for output in list(template.find_all(nodes.Output)):
        output.nodes = [through("_written", each) for each in output.nodes]
    return template


@pass_context
def _looped(context: Context, items: Any) -> Any:
    items = list(items) if isinstance(items, Iterator) else items
    context[BUDGET].spend(len(items) if isinstance(items, Sized) else 0)
    return items


@pass_context
def _written(context: Context, value: Any) -> Any:
    context[BUDGET].written += len(value) if isinstance(value, str) else 1
    _check_room(context[BUDGET].written)
    return value


def _kept(value: Any) -> Any:
    _check_room(len(value) if isinstance(value, str | list) else 0)
    return value


def _check_room(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise ValueError(f"it makes over {MAX_CHARACTERS:,} characters")
