"""The runs' curves, as Plotly's figures."""

import html
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainkit.console import escape_line
from trainkit.reporting.run import (
    EXPERT_FIGURES,
    OBJECTIVE_FIGURES,
    TRAINING_FIGURES,
    VALIDATION_FIGURES,
    Run,
    Series,
)

# Distinct under the common kinds of colour blindness, on a light page and on a dark one.
_COLOURS = ("#2f7ed8", "#e8832a", "#1fa187", "#cc5f9f", "#8c6bd8", "#b09a1e", "#5ab4d6", "#8a8f98")
_DASHES = ("solid", "dash", "dot", "dashdot", "longdash")
_GRID = "rgba(128, 134, 146, 0.18)"
_BACKGROUND: dict[str, Any] = dict.fromkeys(("paper_bgcolor", "plot_bgcolor"), "rgba(0, 0, 0, 0)")
_MAX_MARKERS = 60
_MAX_RESTARTS = 100
_MAX_LABEL_LENGTH = 60

TITLES = {
    "loss": "Training loss",
    "reward": "Reward",
    "completions/mean_length": "Tokens in a sample",
    "rewards/margins": "Reward margin",
    "rewards/accuracies": "Pairs ranked rightly",
    "kl": "KL divergence from the reference",
    "valid_loss": "Validation loss",
    "valid_reward": "Validation reward",
    "valid_rewards/accuracies": "Validation pairs ranked rightly",
    "perplexity": "Validation perplexity",
    "accuracy": "Validation token accuracy (%)",
    "bleu": "Validation BLEU",
    "chrf": "Validation chrF",
    "ter": "Validation TER",
    "learning_rate": "Learning rate",
    "grad_norm": "Gradient norm",
    "tokens_per_second": "Tokens per second",
    "aux_loss": "Balancing loss",
    "max_expert_load": "Busiest expert, over an even share",
}
_MAY_BE_LOGARITHMIC = ("loss", "perplexity", "grad_norm")


@dataclass(frozen=True)
class _Curve:
    """One line of a plot. `best_step` is marked with a star."""

    label: str
    series: Series
    colour: str
    dash: str = "solid"
    best_step: int | None = None


def colour_of(number: int) -> str:
    return _COLOURS[number % len(_COLOURS)]


def plots(runs: Sequence[Run]) -> Iterator[dict[str, Any]]:
    """One Plotly figure for each metric that any run has."""
    restarts = [shape for number, run in enumerate(runs) for shape in _restart_lines(run, colour_of(number))]
    first_steps = (run.history.training.series("loss").steps[:1] for run in runs)
    steps = [*(int(step) for each in first_steps for step in each), *(run.last_step for run in runs)]
    for key, title in _titles(runs).items():
        is_score = key not in (*TRAINING_FIGURES, *EXPERT_FIGURES, *OBJECTIVE_FIGURES)
        if curves := list(
            _validation_curves(runs, key.removeprefix("valid_")) if is_score else _training_curves(runs, key)
        ):
            layout = _layout(key, curves, steps) | {
                "shapes": restarts,
                "showlegend": len(runs) > 1 or is_score,
            }
            traces = [trace for number, each in enumerate(curves) for trace in _traces(each, str(number))]
            yield {"key": re.sub(r"\W", "_", key), "title": title, "data": traces, "layout": layout}


def _titles(runs: Sequence[Run]) -> dict[str, str]:
    """The runs' rewards follow the other validation scores."""
    titles: dict[str, str] = {}
    for key, title in TITLES.items():
        titles[key] = title
        if key == "ter":
            titles |= {f"valid_{each}": f"Validation {each}" for run in runs for each in run.history.rewards}
    return titles | ({"accuracy": "Validation accuracy (%)"} if any(run.ranks_pairs for run in runs) else {})


def expert_map(run: Run, key: str) -> dict[str, Any] | None:
    """The latest loads, as a heat map of layers by experts. Its colours follow the logarithm of the load."""
    if not (latest := run.history.experts) or not latest.shares:
        return None
    loads = [np.array(each) * len(each) for each in latest.shares]
    trace = {
        "type": "heatmap",
        "y": [_label(each.replace(".layers.", " ")) for each in latest.layers],
        "z": [np.log2(each.clip(1 / 4, 4)).round(2).tolist() for each in loads],
        "customdata": [each.round(2).tolist() for each in loads],
        "hovertemplate": "%{y}, expert %{x}: %{customdata} × even<extra></extra>",
        "zmin": -2,
        "zmax": 2,
        "colorscale": [[0, _COLOURS[0]], [0.5, "#e4e6ea"], [1, _COLOURS[1]]],
        "colorbar": {
            "tickvals": [-2, -1, 0, 1, 2],
            "ticktext": ["≤ ¼", "½", "even", "2", "≥ 4"],
            "thickness": 10,
            "outlinewidth": 0,
        },
        "xgap": 1,
        "ygap": 1,
    }
    axis = {"showgrid": False, "zeroline": False, "automargin": True, "ticks": ""}
    layout = _BACKGROUND | {
        "xaxis": axis | {"title": {"text": "expert", "standoff": 4}, "dtick": -(-max(map(len, loads)) // 16)},
        "yaxis": axis | {"type": "category", "autorange": "reversed"},
        "margin": {"l": 44, "r": 12, "t": 12, "b": 36},
    }
    title, height = f"Load on the experts, at step {latest.step:,}", max(180, 60 + 16 * len(loads))
    return {"key": key, "title": title, "height": height, "data": [trace], "layout": layout}


def _training_curves(runs: Sequence[Run], key: str) -> Iterator[_Curve]:
    for number, run in enumerate(runs):
        history = run.history
        columns = history.balance if key in EXPERT_FIGURES else history.training
        columns = history.objective if key in OBJECTIVE_FIGURES else columns
        if columns and (key not in OBJECTIVE_FIGURES or columns.series(key).finite()):
            dash = _DASHES[number // len(_COLOURS) % len(_DASHES)]
            yield _Curve(run.name, columns.series(key), colour_of(number), dash)


def _validation_curves(runs: Sequence[Run], key: str) -> Iterator[_Curve]:
    """Colours distinguish runs, and dashes their corpora. With one run, its corpora get the colours."""
    corpora = list(dict.fromkeys(corpus for run in runs for corpus in run.history.validation))
    for number, run in enumerate(runs):
        if key not in (*VALIDATION_FIGURES, *run.history.rewards):
            continue
        best = run.best()
        for corpus, columns in run.history.validation.items():
            series, index = columns.series(key), corpora.index(corpus)
            if not series.finite() and (
                key != "perplexity" or run.settings.get("objective.type", "sft") != "sft"
            ):
                continue  # The recipe does not ask for this score.
            best_step = best.step if best and corpus == run.primary_valid else None
            if len(runs) == 1:
                yield _Curve(corpus, series, colour_of(index), best_step=best_step)
            else:
                label = f"{run.name}: {corpus}" if corpora[1:] else run.name
                yield _Curve(label, series, colour_of(number), _DASHES[index % len(_DASHES)], best_step)


def _traces(curve: _Curve, group: str) -> Iterator[dict[str, Any]]:
    finite, failures = curve.series.finite(), curve.series.failures()
    shared = {"type": "scatter", "name": _label(curve.label), "legendgroup": group, "showlegend": False}
    line = {"color": curve.colour, "dash": curve.dash, "width": 1.8}
    mode = "lines+markers" if len(finite) <= _MAX_MARKERS else "lines"
    if finite.is_dense:
        faint = {"line": line | {"width": 1, "dash": "solid"}, "opacity": 0.35}
        yield (
            shared
            | _points(finite.extremes())
            | {"mode": mode, **faint, "hovertemplate": "%{y:.5g} (extreme)"}
        )
    main = _points(finite.medians() if finite.is_dense else finite)
    yield shared | main | {"mode": mode, "line": line, "marker": {"size": 4}, "showlegend": True}
    if failures:
        # On a second axis, along the top. A gap in the line would hide a spike between two of them.
        along_the_top = _points(Series(failures.steps, np.ones(len(failures)))) | {"yaxis": "y2"}
        cross = {"symbol": "x", "size": 8, "color": curve.colour}
        yield shared | along_the_top | {"mode": "markers", "marker": cross, "hovertemplate": "not finite"}
    if (is_best := finite.steps == curve.best_step).any():
        best = _points(Series(finite.steps[is_best], finite.values[is_best]))
        star = {"symbol": "star", "size": 13, "color": curve.colour}
        yield shared | best | {"mode": "markers", "marker": star, "hoverinfo": "skip", "cliponaxis": False}


def _points(series: Series) -> dict[str, list[Any]]:
    return {"x": [int(each) for each in series.steps], "y": [float(f"{each:.6g}") for each in series.values]}


def _label(name: str) -> str:
    """Shorten and escape a label, since Plotly interprets tags and entities."""
    name = escape_line(name)
    half = _MAX_LABEL_LENGTH // 2
    return html.escape(
        name if len(name) <= _MAX_LABEL_LENGTH else f"{name[:half]}…{name[-half:]}", quote=False
    )


def _restart_lines(run: Run, colour: str) -> Iterator[dict[str, Any]]:
    style = {"line": {"color": colour, "width": 1, "dash": "dot"}, "layer": "below", "opacity": 0.8}
    for step in sorted({each.step for each in run.history.restarts})[-_MAX_RESTARTS:]:
        yield {"type": "line", "x0": step, "x1": step, "yref": "paper", "y0": 0, "y1": 1, **style}


def _layout(key: str, curves: Sequence[_Curve], steps: list[int]) -> dict[str, Any]:
    """Every plot spans the same `steps`, so that they can be compared."""
    values = np.concatenate([curve.series.finite().values for curve in curves])
    is_wide = key in _MAY_BE_LOGARITHMIC and len(values) and 0 < 20 * values.min() < values.max()
    axis = {"gridcolor": _GRID, "zeroline": False, "automargin": True}
    scale = {"type": "log", "minorloglabels": "complete"} if is_wide else {"type": "linear"}
    if key in ("learning_rate", "tokens_per_second"):
        scale |= {"rangemode": "tozero"}
    exponents = {"exponentformat": "e", "minexponent": 3} if key != "tokens_per_second" else {}
    return {
        "xaxis": axis
        | {
            "hoverformat": ",d",
            "autorangeoptions": {"include": steps},
            "title": {"text": "step", "standoff": 4},
        },
        "yaxis": axis | scale | exponents | {"hoverformat": ".5~g"},
        "yaxis2": {"overlaying": "y", "range": [0, 1.04], "visible": False, "fixedrange": True},
        "legend": {
            "orientation": "h",
            "x": 0,
            "y": 1,
            "yanchor": "bottom",
            "tracegroupgap": 0,
            "traceorder": "normal",
        },
        "margin": {"l": 44, "r": 12, "t": 28, "b": 36},
        "hovermode": "x unified",
        **_BACKGROUND,
    }
