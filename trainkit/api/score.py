"""`trainkit.score`: scores outputs that exist already, and tests whether systems differ."""

import inspect
import logging
from collections.abc import Sequence
from os import PathLike, fspath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainkit.config.sections.metrics import CORPUS_METRICS, NAMED_METRICS, is_code, metrics_by_key
from trainkit.data.corpus.sources import local_file
from trainkit.errors import UserError
from trainkit.readers.lines import read_lines
from trainkit.readers.words import NEWLINE
from trainkit.scores import final_number, sacrebleu_metric
from trainkit.user_code import load_named

logger = logging.getLogger(__name__)

Files = str | PathLike[str] | Sequence[str | PathLike[str]]

# As in sacreBLEU, so that all metrics' tests are alike.
_RESAMPLES, _SEED = 1000, 12345
_LINES_IN_A_CALL = 32


def score(
    ref: Files,
    hyp: Files,
    *,
    src: str | PathLike[str] | None = None,
    tgt_lang: str | None = None,
    metrics: Sequence[str] = CORPUS_METRICS,
    lowercase: bool = False,
    tokenize: str | None = None,
) -> dict[str, Any]:
    """Scores each `hyp` file against the `ref` files, line by line.

    Returns `signatures` by metric, and `systems`: for each file its `name`, and by metric its `score`. With
    several files there is also `ci`, half the width of the 95% interval, and for all but the first the
    `p_value` of a paired bootstrap test against that one. `src` is for metrics in Python.
    """
    if unknown := [each for each in metrics if not (is_code(each) or str(each).lower() in NAMED_METRICS)]:
        raise UserError(
            f"`{unknown[0]}` is not a metric; choose from {', '.join(NAMED_METRICS)}, or FILE.py:NAME"
        )
    chosen, hyps, refs = metrics_by_key(metrics), _names(hyp), _names(ref)
    by_line = {key: each for key, each in chosen.items() if each not in CORPUS_METRICS}
    if not (chosen and hyps and refs):
        raise UserError("name at least one --ref, one --hyp and one metric")
    if by_line and len(refs) > 1:
        raise UserError(f"{next(iter(by_line))} takes one reference; leave out the others")
    if (tokenize and "bleu" not in chosen) or (lowercase and not {"bleu", "chrf"} & chosen.keys()):
        raise UserError(f"--{'tokenize' if tokenize else 'lowercase'} has no effect on these metrics")
    if src and not any(map(is_code, by_line.values())):
        logger.warning("--src has no effect: only a metric in Python reads the sources")
    lines = _read_alike([*refs, *hyps, *_names(src or ())])
    references = [lines[each] for each in refs]
    systems: list[dict[str, Any]] = [{"name": each} for each in hyps]
    signatures = {}
    for key, spec in chosen.items():
        outputs = [lines[each] for each in hyps]
        if key in by_line:
            sources = lines[fspath(src)] if src else None
            found = _paired_means(
                [_line_scores(spec, name, lines[name], references[0], sources) for name in hyps]
            )
        else:
            metric = sacrebleu_metric(key, references[0], tgt_lang, lowercase=lowercase, tokenize=tokenize)
            signatures[key], found = _by_sacrebleu(metric, outputs, references)
        for system, figures in zip(systems, found, strict=True):
            system[key] = {name: float(each) for name, each in figures.items() if each is not None}
    return {"lines": len(references[0]), "signatures": signatures, "systems": systems}


def _names(files: Files) -> list[str]:
    return [fspath(each) for each in ([files] if isinstance(files, str | PathLike) else files)]


def _read_alike(names: Sequence[str]) -> dict[str, list[str]]:
    """An empty line is an output like any other, except where an editor has left some at a file's end."""
    lines = {}
    for name in names:
        if not (path := local_file(name)).exists():
            raise UserError(f"no such file: {name}")
        lines[name] = [each.replace(NEWLINE, " ").rstrip() for each in read_lines(path, name)]
    count = max((place for place, each in enumerate(lines[names[0]], 1) if each), default=0)
    if not count:
        raise UserError(f"{names[0]} holds no reference")
    count = max(
        count, min(map(len, lines.values())) if any(any(each[count:]) for each in lines.values()) else 0
    )
    for name, own in lines.items():
        if len(own) < count or any(own[count:]):
            sizes = f"{name} has {len(own):,} lines, and {names[0]} has {len(lines[names[0]]):,}"
            raise UserError(f"{sizes}; the files must match line for line")
    return {name: own[:count] for name, own in lines.items()}


def _by_sacrebleu(
    metric: Any, outputs: list[list[str]], references: list[list[str]]
) -> tuple[str, list[dict[str, Any]]]:
    if len(outputs) == 1:
        figure = metric.corpus_score(outputs[0], references).score
        return metric.get_signature().format(), [{"score": figure}]
    from sacrebleu.significance import PairedTest

    named: Any = [(str(number), each) for number, each in enumerate(outputs)]
    signatures, results = PairedTest(named, {"metric": metric}, references, "bs", _RESAMPLES)()
    [(key, signature)] = signatures.items()
    found: Any = results[key]
    figures: list[dict[str, Any]] = [
        {"score": each.score, "ci": each.ci, "p_value": each.p_value} for each in found
    ]
    for own, lines in zip(figures[1:], outputs[1:], strict=True):
        if lines == outputs[0]:  # No resample exceeds a gap of 0, which sacreBLEU takes for significance.
            own["p_value"] = 1.0
    return signature.format(), figures


def _line_scores(
    spec: str, name: str, outputs: list[str], references: list[str], sources: list[str] | None
) -> NDArray[np.float64]:
    """NaN where a function gives None."""
    import torch

    from trainkit.evaluation import TRAINER_ARGUMENTS
    from trainkit.rewards import Sample, check_arguments, load_rewards

    if spec == "final_number" and None in (numbers := list(map(final_number, references))):
        raise UserError(
            f"reference {numbers.index(None) + 1} ends in no plain number, which final_number needs"
        )
    [reward] = load_rewards([spec], torch.device("cpu"), "--metrics")
    check_arguments([spec], (), "--metrics")
    if sources is None and is_code(spec) and _takes(spec, "prompts"):
        raise UserError(f"{spec} takes `prompts`; name the sources with --src")
    samples = [
        Sample(
            output,
            [],
            False,
            {"prompt": source, "reference": reference, "columns": {}, "where": f"{name}:{number}"},
        )
        for number, (output, reference, source) in enumerate(
            zip(outputs, references, sources or [""] * len(outputs), strict=True), 1
        )
    ]
    starts = range(0, len(samples), _LINES_IN_A_CALL)
    values = np.concatenate([reward(samples[at : at + _LINES_IN_A_CALL], TRAINER_ARGUMENTS) for at in starts])
    if np.isnan(values).all():
        raise UserError(f"{spec} gives None for every line of {name}")
    return values


def _takes(spec: str, argument: str) -> bool:
    return argument in inspect.signature(load_named(spec)).parameters


def _paired_means(systems: list[NDArray[np.float64]]) -> list[dict[str, Any]]:
    """Koehn's paired bootstrap: how often a resample's gap, less its mean, exceeds the real gap."""
    means = [np.nanmean(each) for each in systems]
    if len(systems) == 1:
        return [{"score": means[0]}]
    random, count = np.random.default_rng(_SEED), len(systems[0])
    resampled = np.array(
        [
            [np.nanmean(each[drawn]) for each in systems]
            for drawn in (random.choice(count, count) for _ in range(_RESAMPLES))
        ]
    ).T
    found: list[dict[str, Any]] = []
    for mean, own in zip(means, resampled, strict=True):
        low, high = np.nanpercentile(own, [2.5, 97.5])
        gaps = np.abs(own - resampled[0])
        beyond = np.count_nonzero(gaps - np.nanmean(gaps) >= abs(mean - means[0]))
        found.append(
            {
                "score": mean,
                "ci": (high - low) / 2,
                "p_value": (beyond + 1) / (_RESAMPLES + 1) if found else None,
            }
        )
    return found
