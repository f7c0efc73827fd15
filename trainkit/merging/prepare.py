"""Turns a merge recipe into an `Output`, and searches for its weights and densities by a loss."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

from trainkit.config.merge import MergeRequest
from trainkit.errors import UserError
from trainkit.merging.engine import Output
from trainkit.merging.inputs import Inputs, open_inputs
from trainkit.merging.methods import METHODS, Method, why_no_method
from trainkit.merging.plan import Plan, make_plan
from trainkit.merging.tensor_map import Resolver
from trainkit.options import KeyPath

logger = logging.getLogger(__name__)

_SEARCHED = {"weight": 1.0, "density": 1.0, "t": 0.5}
"""The parameters that are searched, each with its start where the recipe gives none."""
_NORMALIZING = ("normalize", "normalize_weights")
_FIRST_STEP, _LAST_STEP = 0.4, 0.02

Point = tuple[float, ...]
Loss = TypeVar("Loss", float, tuple[float, ...])
"""Lower is better. In a tuple, the later numbers break ties."""


def prepare(request: MergeRequest, *, searches: bool) -> Output:
    """Checks a recipe, opens its models and plans the merge. It may omit the numbers to be searched."""
    recipe = request.recipe
    if (method := METHODS.get(recipe.merge_method)) is None:
        raise request.fault(("merge_method",), why_no_method(recipe.merge_method))
    Resolver(request, method).check_settings()
    if recipe.given("seed") and not method.is_random:
        request.notice(("seed",), f"the seed has no effect, as {recipe.merge_method} is not random")
    inputs = open_inputs(request, needs_base=method.base == "needed")
    if searches:
        request = request.changed(
            {each.path: each.start for each in search_variables(request, method, inputs)}
        )
    return Output(make_plan(request, method, inputs))


def varied(plan: Plan, changes: Mapping[KeyPath, float]) -> Output:
    """The same merge with some of the recipe's numbers changed."""
    return Output(make_plan(plan.request.changed(changes), plan.method, plan.inputs))


@dataclass(frozen=True)
class SearchVariable:
    """A number in the recipe that the search varies. Its steps are fractions of `scale`."""

    path: KeyPath
    label: str
    start: float
    low: float
    high: float

    @property
    def scale(self) -> float:
        return abs(self.start) or 1.0


def search_variables(request: MergeRequest, method: Method, inputs: Inputs) -> list[SearchVariable]:
    """The numbers to search. A value that has filters or a gradient is left as it is."""
    if not request.recipe.models:
        raise UserError("--search works on a recipe with `models`, not on slices or modules")
    if not (variables := list(_variables(request, method, inputs))):
        name = request.recipe.merge_method
        raise UserError(
            f"--search needs a weight, density or t that is a plain number, and this {name} has none"
        )
    return variables


def _variables(request: MergeRequest, method: Method, inputs: Inputs) -> Iterator[SearchVariable]:
    recipe = request.recipe
    for name, default in _SEARCHED.items():
        if (parameter := method.parameters.get(name)) is None:
            continue
        holders: list[tuple[KeyPath, str, object]] = [((), name, recipe.parameters.get(name, default))]
        if parameter.per_model:
            holders = [
                (("models", index), f"{name} of {source.label}", each.parameters.get(name, holders[0][2]))
                for index, each in enumerate(recipe.models)
                if (source := inputs.named[each.model]) is not inputs.base or method.base == "unused"
            ]
        is_fixed = name == "weight" and _has_single_normalized_weight(request, method, inputs)
        for path, label, start in holders:
            if isinstance(start, float):
                low, high = (start, start) if is_fixed else (parameter.low, parameter.high)
                yield SearchVariable((*path, "parameters", name), label, start, low, high)


def _has_single_normalized_weight(request: MergeRequest, method: Method, inputs: Inputs) -> bool:
    """Whether there is one weight, which is divided by itself, so that all its values give one merge."""
    recipe = request.recipe
    sources = {inputs.named[each.model] for each in recipe.models} - {inputs.base}
    base_is_a_model = inputs.base is not None and method.base == "unused"
    switches = (name for name in _NORMALIZING if name in method.parameters)
    divides = any(recipe.parameters.get(name, method.parameters[name].default) == 1 for name in switches)
    return divides and len(sources) + base_is_a_model == 1


def search(
    variables: list[SearchVariable],
    loss_of: Callable[[Point], Loss | None],
    budget: int,
    shown: Callable[[Point], str] = lambda point: "",
) -> dict[Point, Loss]:
    """Coordinate descent. Returns the loss of each point that was tried, in order.

    Each variable moves for as long as that helps, and when none helps, the steps are halved. `loss_of` gives
    None for a point that is no valid merge, and `shown` a tried point's scores for the log.
    """
    losses: dict[Point, Loss] = {}
    invalid: set[Point] = set()

    def improves(point: Point) -> bool:
        if point in losses or point in invalid or len(losses) >= budget:
            return False
        if (loss := loss_of(point)) is None:
            invalid.add(point)
            return False
        is_best, losses[point] = all(loss < each for each in losses.values()), loss
        values = ", ".join(
            f"{variable.label} {value:g}" for variable, value in zip(variables, point, strict=True)
        )
        logger.info("Trial %d/%d  %s%s  %s", len(losses), budget, shown(point), " (best)" * is_best, values)
        return is_best

    best, step = tuple(each.start for each in variables), _FIRST_STEP
    improves(best)
    while step >= _LAST_STEP and len(losses) < budget:
        before = best
        for index, variable in enumerate(variables):
            for delta in (-step, step):
                while improves(point := _moved(best, index, variable, delta)):
                    best = point
        step = step / 2 if best == before else step
    return losses


def _moved(point: Point, index: int, variable: SearchVariable, step: float) -> Point:
    value = min(max(float(f"{point[index] + step * variable.scale:.6g}"), variable.low), variable.high)
    return (*point[:index], value, *point[index + 1 :])
