"""The registry of merge methods, under mergekit's names and with its defaults.

`--help` reads it, and must not wait for torch. So a function is named here, and imported when called.
"""

import keyword
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Literal

from trainkit.options import guess_or_choices

if TYPE_CHECKING:
    from torch import Tensor

    from trainkit.merging.methods.operands import Operands


Values = Mapping[str, Any]
"""The parameters' values by name. A per-model parameter is a list."""
Problems = Callable[[Values, int], Iterator[str]]

# Masks always take a byte a value here.
_BYTE_MASKS = ("int8_mask",)


class Undefined(Exception):
    """The method's formula has no value for these tensors."""


@dataclass(frozen=True)
class Parameter:
    """A method's parameter. It is required if `default` is None, and otherwise has the default's type."""

    default: float | bool | None = None
    low: float = -math.inf
    high: float = math.inf
    per_model: bool = False


_WEIGHT = Parameter(per_model=True)


@dataclass(frozen=True)
class Method:
    """A merge method: a function on tensors, its parameters, and the models that it takes.

    `models` bounds their number, without the base. If the base is `unused`, one that is named is an ordinary
    model. `problems` says what is wrong with the values for a tensor of a given size. `granted` are
    mergekit's options that are always in force here. `sees_origin` takes the values, and whether there is a
    base. It is false if adding a constant to every input only adds it to the result.
    """

    function: Callable[..., "Tensor"]
    parameters: Mapping[str, Parameter] = field(default_factory=dict)
    base: Literal["needed", "optional", "unused"] = "needed"
    models: tuple[int, float] = (1, math.inf)
    problems: Problems = lambda values, size: iter(())
    is_random: bool = False
    granted: tuple[str, ...] = ()
    sees_origin: Callable[[Values, bool], bool] = lambda values, has_base: not has_base

    def __call__(self, operands: "Operands", values: Values) -> "Tensor":
        arguments = {name + "_" * keyword.iskeyword(name): value for name, value in values.items()}
        return self.function(operands, **arguments)


def sums_to_zero(weights: Sequence[float]) -> bool:
    """Whether they sum to zero, but for rounding."""
    return abs(math.fsum(weights)) <= 1e-9 * math.fsum(map(abs, weights))


def _zero_sum(values: Values, size: int, switch: str | None = "normalize") -> Iterator[str]:
    """Rejects weights that sum to zero. `switch` is the parameter that turns the division by that sum off."""
    weights = values["weight"]
    if (switch is None or values[switch]) and sums_to_zero(weights):
        hint = "change them" + (f", or set {switch} to false" if switch else "")
        shown = ", ".join(f"{each:g}" for each in weights)
        yield f"the weights {shown} sum to zero and cannot be normalized; {hint}"


def _weight_problems(values: Values, size: int) -> Iterator[str]:
    if any(values["weight"]):
        yield from _zero_sum(values, size)


def _count_problems(values: Values, size: int) -> Iterator[str]:
    yield from _weight_problems(values, size)
    for density in values["density"]:
        if int(density * size) == 0:
            yield f"density {density:g} keeps none of {size:,} values; raise it, or set the weight to 0"


def _chance_problems(values: Values, size: int) -> Iterator[str]:
    yield from _weight_problems(values, size)
    for density, epsilon in zip(values["density"], values["epsilon"], strict=True):
        if density < 1 and not 0 < density - epsilon <= density + epsilon < 1:
            yield f"density {density:g} plus or minus epsilon {epsilon:g} must lie between 0 and 1"


def _nuslerp_problems(values: Values, size: int) -> Iterator[str]:
    if any(values["weight"]):
        yield from _zero_sum(values, size, None)
    if values["nuslerp_row_wise"] and values["nuslerp_flatten"]:
        yield "nuslerp_row_wise acts only when nuslerp_flatten is false; set that, or leave it out"


_DENSITY = {"density": Parameter(1.0, 0, 1, per_model=True)}
# A sparsifier's parameters, and the check of their values.
_SPARSIFIERS: dict[str | None, tuple[dict[str, Parameter], Problems]] = {
    None: ({}, _weight_problems),
    "by_magnitude": (_DENSITY, _count_problems),
    "by_band": (_DENSITY | {"gamma": Parameter(0.01, 0, 1, per_model=True)}, _count_problems),
    "at_random": (_DENSITY, _weight_problems),
    "at_random_by_rank": (_DENSITY | {"epsilon": Parameter(0.15, 0, 0.5, per_model=True)}, _chance_problems),
}
_RAM = {"epsilon": Parameter(1e-5, low=0)}


def _function(name: str) -> Callable[..., Any]:
    """A function that is imported when it is called. `name` is `module:function`, within this package."""
    return lambda *arguments, **keywords: resolve_name(f"{__name__}.{name}")(*arguments, **keywords)


def _task_vectors(sparsifier: str | None, *, consensus: bool = False, normalize: bool = False) -> Method:
    sparsifier_parameters, problems = _SPARSIFIERS[sparsifier]
    is_random = sparsifier in ("at_random", "at_random_by_rank")
    parameters = {
        "weight": _WEIGHT,
        **sparsifier_parameters,
        "normalize": Parameter(normalize),
        "lambda": Parameter(1.0),
    }
    sparsify = _function(f"elementwise:{sparsifier}") if sparsifier else None
    return Method(
        partial(_function("elementwise:task_vectors"), sparsifier=sparsify, consensus=consensus),
        parameters | ({"rescale": Parameter(is_random)} if sparsifier else {}),
        problems=problems,
        is_random=is_random,
        granted=_BYTE_MASKS,
    )


METHODS = {
    "linear": Method(
        _function("elementwise:linear"),
        {"weight": _WEIGHT, "normalize": Parameter(True)},
        base="unused",
        problems=_zero_sum,
        sees_origin=lambda values, _: not values["normalize"],
    ),
    "slerp": Method(
        _function("geometric:slerp"), {"t": Parameter()}, models=(1, 1), sees_origin=lambda *_: True
    ),
    "nuslerp": Method(
        _function("geometric:nuslerp"),
        {"weight": _WEIGHT, "nuslerp_flatten": Parameter(True), "nuslerp_row_wise": Parameter(False)},
        base="optional",
        models=(2, 2),
        problems=_nuslerp_problems,
    ),
    "multislerp": Method(
        _function("geometric:multislerp"),
        {"weight": _WEIGHT, "normalize_weights": Parameter(True), "eps": Parameter(1e-8, low=0)},
        base="optional",
        problems=partial(_zero_sum, switch="normalize_weights"),
    ),
    "karcher": Method(
        _function("geometric:karcher"),
        {"max_iter": Parameter(10, 0, 1e6), "tol": Parameter(1e-5, low=0)},
        base="unused",
    ),
    "task_arithmetic": _task_vectors(None),
    "ties": _task_vectors("by_magnitude", consensus=True, normalize=True),
    "dare_linear": _task_vectors("at_random"),
    "dare_ties": _task_vectors("at_random", consensus=True),
    "breadcrumbs": _task_vectors("by_band"),
    "breadcrumbs_ties": _task_vectors("by_band", consensus=True),
    "della": _task_vectors("at_random_by_rank", consensus=True, normalize=True),
    "della_linear": _task_vectors("at_random_by_rank"),
    "model_stock": Method(
        _function("geometric:model_stock"), {"filter_wise": Parameter(False)}, models=(2, math.inf)
    ),
    "sce": Method(_function("elementwise:sce"), {"select_topk": Parameter(1.0, 0, 1)}, granted=_BYTE_MASKS),
    "nearswap": Method(_function("elementwise:nearswap"), {"t": Parameter(low=0)}, models=(1, 1)),
    "arcee_fusion": Method(_function("elementwise:arcee_fusion"), models=(1, 1)),
    "passthrough": Method(
        _function("elementwise:passthrough"),
        {"scale": Parameter(1.0, per_model=True)},
        base="unused",
        models=(1, 1),
        sees_origin=lambda values, _: values["scale"] != [1],
    ),
    "ram": Method(_function("elementwise:ram"), _RAM),
    "ramplus_tl": Method(
        _function("elementwise:ram"), _RAM | {"r": Parameter(0.1, low=0), "alpha": Parameter(0.2, low=0)}
    ),
}


def why_no_method(name: str) -> str:
    return f"`{name}` is not a merge method; {guess_or_choices(name, METHODS)}"
