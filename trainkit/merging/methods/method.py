"""What a merge method is: a function on tensors, its parameters, and the models that it takes."""

import keyword
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from torch import Tensor

    from trainkit.merging.operands import Operands

Values = Mapping[str, Any]
"""By parameter. One that each model has for itself is a list."""


class Undefined(Exception):
    """The method's formula has no value for these tensors."""


@dataclass(frozen=True)
class Parameter:
    """A `default` of None means that it is required. The default's type is the parameter's."""

    default: float | bool | None = None
    low: float = -math.inf
    high: float = math.inf
    per_model: bool = False


WEIGHT = Parameter(per_model=True)


@dataclass(frozen=True)
class Method:
    """`models` counts all but the base. Where the base is `unused`, one that is named is a model like any.

    `faults` says what is wrong with values, given the tensor's size. `granted` are keys that always hold.
    """

    function: Callable[..., "Tensor"]
    parameters: Mapping[str, Parameter] = field(default_factory=dict)
    base: Literal["needed", "optional", "unused"] = "needed"
    models: tuple[int, float] = (1, math.inf)
    faults: Callable[[Values, int], Iterator[str]] = lambda values, size: iter(())
    is_random: bool = False
    granted: tuple[str, ...] = ()

    def __call__(self, operands: "Operands", values: Values) -> "Tensor":
        arguments = {name + "_" * keyword.iskeyword(name): value for name, value in values.items()}
        return self.function(operands, **arguments)


def cancel(weights: Sequence[float]) -> bool:
    """Whether they sum to zero, but for rounding."""
    return abs(math.fsum(weights)) <= 1e-9 * math.fsum(map(abs, weights))


def zero_sum_faults(weights: Sequence[float], switch: str | None) -> Iterator[str]:
    """For a method that divides by the weights' sum, unless that parameter is false."""
    if cancel(weights):
        hint = "change them" + (f", or set {switch} to false" if switch else "")
        yield f"the weights {', '.join(f'{each:g}' for each in weights)} sum to zero, a divisor here; {hint}"
