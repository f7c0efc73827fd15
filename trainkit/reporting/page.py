"""Renders the report: its tables, its plots, and the scripts that it needs to open offline."""

import base64
import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np
from markupsafe import Markup

from trainkit.config.loading.resolved import to_yaml
from trainkit.config.sections.data import is_validation
from trainkit.console import escape_controls
from trainkit.errors import UserError
from trainkit.reporting.plots import colour_of, expert_map, plots
from trainkit.reporting.run import Profile, RankUsage, Run

_ABSENT = "–"
_SCORE_NAMES = {"bleu": "BLEU", "chrf": "chrF", "ter": "TER"}


@dataclass(frozen=True)
class Table:
    """Rows of plain text. `numeric` holds the indices of the right-aligned columns."""

    title: str
    columns: list[str]
    rows: list[list[str]]
    numeric: Sequence[int] = ()
    note: str = ""


def summary(run: Run) -> dict[str, str]:
    training, best, limit = run.history.training, run.best(), run.settings.get("training.train_steps")
    loss, tokens, speed = (training.series(key).values for key in ("loss", "tokens", "tokens_per_second"))
    names = _SCORE_NAMES | ({} if run.ranks_pairs else {"accuracy": "token accuracy"})
    timed = (tokens > 0) & (speed > 0)
    seconds = float((tokens[timed] / speed[timed]).sum())
    return {
        "Step": f"{run.last_step:,}" + (f" of {limit:,}" if isinstance(limit, int) and limit > 0 else ""),
        "Last loss": _ABSENT
        if not len(loss)
        else f"{loss[-1]:.4f}"
        if np.isfinite(loss[-1])
        else "not finite",
        "Best step": f"{best.step:,}" if best else _ABSENT,
        "Best score": f"{names.get(best.criterion, best.criterion)} {best.score:.5g}" if best else _ABSENT,
        "Tokens": f"{np.nansum(tokens):,.0f}",
        "Tokens per second": f"{tokens[timed].sum() / seconds:,.0f}" if seconds else _ABSENT,
        "Time in steps": _duration(seconds),
        "Restarts": f"{len(run.history.restarts):,}",
    }


def differences(runs: Sequence[Run]) -> Table | None:
    """The keys in which the runs' recipes differ, apart from their folders, which always do."""
    known = [(run.name, run.settings) for run in runs if run.recipe]
    if len(known) < 2:
        return None
    keys = dict.fromkeys(key for _, settings in known for key in settings if key != "training.model_path")
    rows = [
        [key, *(_setting(settings.get(key)) for _, settings in known)]
        for key in keys
        if any(settings.get(key) != known[0][1].get(key) for _, settings in known)
    ]
    note = "" if rows else "The recipes are the same."
    return Table("Where the recipes differ", ["Key", *(name for name, _ in known)], rows, note=note)


def details(run: Run) -> list[Table]:
    tables = [_data_mix(run), *_samples(run), *_completions(run), _restarts(run), _ranks(run), _profiles(run)]
    return [table for table in tables if table.rows]


def _data_mix(run: Run) -> Table:
    settings, manifest, data = run.settings, run.manifest, run.recipe.get("data")
    names = [str(name) for name in data] if isinstance(data, dict) else []
    weights = {name: settings.get(f"data.{name}.weight") or 1 for name in names if not is_validation(name)}
    lines = manifest.fingerprints.get("lines", {}) if manifest else {}
    dropped = manifest.progress.get("dropped", {}) if manifest else {}
    rows = []
    for name in names:
        if name not in weights:
            rows.append([name, "validation", *[_ABSENT] * 4])
            continue
        held_out = settings.get(f"data.{name}.valid_fraction")
        use = f"training, and {100 * held_out:g}% for validation" if held_out else "training"
        share = f"{weights[name] / sum(weights.values()):.1%}"
        counts = ", ".join(f"{reason} {count:,}" for reason, count in dropped.get(name, {}).items())
        size, drops = (f"{lines[name]:,}", counts or "none") if name in lines else (_ABSENT, _ABSENT)
        rows.append([name, use, str(weights[name]), share, size, drops])
    note = (
        f"Drops count all that was read, in every epoch, up to the checkpoint of step {manifest.step:,}."
        if manifest
        else "Lines and drops are known from the first checkpoint on."
    )
    columns = ["Corpus", "Use", "Weight", "Share", "Lines", "Dropped or truncated"]
    return Table("Data mix", columns, rows, (2, 3, 4), note)


def _samples(run: Run) -> Iterator[Table]:
    columns = ["Source", "Reference", "Prediction"]
    for latest in run.history.samples.values():
        rows = [[sample.get(column.lower(), _ABSENT) for column in columns] for sample in latest.samples]
        yield Table(f"Samples of {latest.corpus}, at step {latest.step:,}", columns, rows)


def _completions(run: Run) -> Iterator[Table]:
    if (latest := run.history.completions) and latest.samples:
        keys = [key for key in latest.samples[0] if key != "prompt"]
        rows = [
            [_ABSENT if each.get(key) is None else str(each[key]) for key in keys] for each in latest.samples
        ]
        title, note = (
            f"Samples of one prompt, at step {latest.step:,}",
            str(latest.samples[0].get("prompt", "")),
        )
        yield Table(title, list(map(str.capitalize, keys)), rows, range(len(keys) - 2, len(keys)), note)


def _restarts(run: Run) -> Table:
    rows = [
        [each.time.replace("T", " "), f"{each.step:,}", f"{each.reached:,}"] for each in run.history.restarts
    ]
    return Table("Restarts", ["Time", "Resumed from step", "Had reached step"], rows, (1, 2))


def _ranks(run: Run) -> Table:
    ranks = [usage for _, usage in sorted(run.history.ranks.items())]
    columns = ["Rank", "Host", "Parameters", "Optimizer", "Peak", "Sent", "Computing", "Waiting"]
    columns += ["Place"] if any(each.place for each in ranks) else []
    title = f"Ranks, at step {ranks[0].step:,}" if ranks else ""
    note = "Traffic and times count from the job's last start before that step."
    return Table(title, columns, [_rank_row(each)[: len(columns)] for each in ranks], range(2, 8), note)


def _rank_row(usage: RankUsage) -> list[str]:
    sizes = usage.parameter_bytes, usage.optimizer_bytes, usage.peak_bytes, usage.bytes_sent
    times = usage.seconds_computing, usage.seconds_waiting
    return [
        str(usage.rank),
        usage.host,
        *map(_size, sizes),
        *(_ABSENT if seconds is None else _duration(seconds) for seconds in times),
        ", ".join(f"{axis} {index}" for axis, index in usage.place.items()),
    ]


def _profiles(run: Run) -> Table:
    profiles = [profile for _, profile in sorted(run.history.profiles.items())]
    phases = list(dict.fromkeys(phase for each in profiles for phase in each.seconds))
    rows = [[str(each.rank), *(_phase_time(each, phase) for phase in phases)] for each in profiles]
    title = f"A step's time by phase, at step {profiles[0].step:,}" if profiles else ""
    return Table(title, ["Rank", *phases], rows, range(1, len(phases) + 1))


def _phase_time(profile: Profile, phase: str) -> str:
    seconds = profile.seconds.get(phase)
    return _ABSENT if seconds is None else f"{1000 * seconds / profile.steps:,.1f} ms"


def _setting(value: Any) -> str:
    if value is None:
        return "(unset)"
    return value if value and isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _size(count: float) -> str:
    unit, length = ("GiB", 2**30) if count >= 2**31 else ("MiB", 2**20)
    return f"{count / length:,.1f} {unit}"


def _duration(seconds: float) -> str:
    for unit, length in (("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.1f} s"


def plotting_library() -> str:
    """The source of plotly.js."""
    try:
        from plotly.offline import get_plotlyjs
    except ImportError as error:
        hint = "install trainkit's `report` extra (`pip install plotly`)"
        raise UserError(f"a report needs plotly; {hint}") from error
    return get_plotlyjs()


def page(runs: Sequence[Run], library: str) -> str:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_escape_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    # A browser normalizes line ends before it hashes a script for the content security policy.
    scripts = [each.replace("\r\n", "\n") for each in (library, _asset("page.js"))]
    views, curves = [_view(run, number) for number, run in enumerate(runs)], list(plots(runs))
    return environment.from_string(_asset("page.html")).render(
        runs=views,
        plots=curves,
        figures=curves + [each["experts"] for each in views if each["experts"]],
        differences=differences(runs),
        style=Markup(_asset("page.css")),
        scripts=[Markup(each) for each in scripts],
        script_hashes=Markup(" ".join(f"'sha256-{_digest(each)}'" for each in scripts)),
    )


def _view(run: Run, number: int) -> dict[str, Any]:
    return {
        "name": run.name,
        "colour": colour_of(number),
        "experts": expert_map(run, f"experts-{number + 1}"),
        "summary": summary(run),
        "tables": details(run),
        "recipe": to_yaml(run.recipe) if run.recipe else "",
        "damaged_lines": run.history.damaged_lines,
    }


def _escape_text(value: Any) -> Any:
    return escape_controls(value) if type(value) is str else value


def _asset(name: str) -> str:
    return files("trainkit.reporting").joinpath(name).read_text("utf-8")


def _digest(script: str) -> str:
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
