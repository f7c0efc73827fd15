"""From a recipe to an output that is ready to be written, with every check on the way."""

from collections.abc import Mapping

from trainkit.config.merge_file import MergeRequest
from trainkit.config.section import KeyPath
from trainkit.merging.inputs import open_inputs
from trainkit.merging.methods import METHODS, why_no_method
from trainkit.merging.output import Output
from trainkit.merging.parameters import Resolver
from trainkit.merging.plan import Plan, make_plan
from trainkit.merging.search import search_variables


def prepare(request: MergeRequest, *, searches: bool) -> Output:
    """For a search, the recipe may leave out the numbers that are to be found."""
    recipe = request.recipe
    if (method := METHODS.get(recipe.merge_method)) is None:
        raise request.fault(("merge_method",), why_no_method(recipe.merge_method))
    Resolver(request, method).check_settings()
    if recipe.given("seed") and not method.is_random:
        request.notice(("seed",), f"the seed has no effect, as {recipe.merge_method} draws nothing")
    inputs = open_inputs(request, needs_base=method.base == "needed")
    if searches:
        request = request.changed(
            {each.path: each.start for each in search_variables(request, method, inputs)}
        )
    return Output(make_plan(request, method, inputs))


def varied(plan: Plan, changes: Mapping[KeyPath, float]) -> Output:
    return Output(make_plan(plan.request.changed(changes), plan.method, plan.inputs))
