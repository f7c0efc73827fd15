"""The figures of `profile.json`, as lines for the terminal."""

from collections.abc import Iterator
from typing import Any

from trainkit.training.profiling.layers import DIRECTIONS


def summary_lines(profile: dict[str, Any]) -> Iterator[str]:
    """Times are means over the ranks. Each rank's own are in the file."""
    steps, seconds = profile["steps"], profile["wall_seconds"]
    of_ranks = f", as the mean of {len(profile['ranks'])} ranks" * (len(profile["ranks"]) > 1)
    yield f"Profile of steps {profile['first_step']} to {profile['last_step']}{of_ranks}"
    yield f"  {'phase':<14}{'seconds':>10}{'ms a step':>12}{'share':>8}"
    for name, own in {**profile["seconds"], "all": seconds}.items():
        yield f"  {name:<14}{own:>10,.2f}{1000 * own / steps:>12,.1f}{own / seconds:>8.1%}"
    if layers := profile.get("layers"):
        yield f"  {'ms a step':<20}" + "".join(f"{each:>12}" for each in DIRECTIONS)
        for name, own in layers.items():
            yield f"  {name:<20}" + "".join(f"{1000 * own[each] / steps:>12,.1f}" for each in DIRECTIONS)
    achieved, ceiling = profile["flops_per_second"], profile["ceiling_flops_per_second"]
    yield (
        f"Without validation and saving: {_rate(achieved)}, which is {achieved / ceiling:.0%} of the"
        f" {_rate(ceiling)} that {profile['compute_dtype']} matrix products alone reach here"
    )
    yield f"The largest cost is {profile['largest_cost']}: {profile['advice']}"


def _rate(flops: float) -> str:
    return f"{flops / 1e12:,.1f} TFLOP/s" if flops >= 1e13 else f"{flops / 1e9:,.1f} GFLOP/s"
