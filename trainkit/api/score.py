"""`trainkit.score`: scores outputs that exist already, and tests whether systems differ."""

import logging
import re
import unicodedata
from collections.abc import Sequence
from os import PathLike, fspath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainkit.api.metrics import checked_metrics, set_up_comet
from trainkit.config.sections.metrics import CORPUS_METRICS, Comet, is_code
from trainkit.data.corpus.sources import local_file
from trainkit.errors import UserError
from trainkit.readers.lines import read_lines
from trainkit.readers.words import NEWLINE
from trainkit.scorers.bootstrap import RESAMPLES, SEED, Indices, paired_means, paired_test
from trainkit.scorers.comet import segment_scores
from trainkit.scorers.functions import CorpusFunction, is_corpus_function
from trainkit.scorers.texts import check_scorers, needs_reference, needs_source
from trainkit.scores import final_number, sacrebleu_metric

logger = logging.getLogger(__name__)

Files = str | PathLike[str] | Sequence[str | PathLike[str]]

_LINES_IN_A_CALL = 32
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1b\x7f]")


def score(
    ref: Files | None,
    hyp: Files,
    *,
    src: str | PathLike[str] | None = None,
    tgt_lang: str | None = None,
    metrics: Sequence[str] = CORPUS_METRICS,
    lowercase: bool = False,
    tokenize: str | None = None,
    comet_model: str | PathLike[str] | None = None,
    comet_program: str | PathLike[str] | None = None,
    comet_batch_size: int | None = None,
    comet_device: str | None = None,
) -> dict[str, Any]:
    """Scores each `hyp` file against the `ref` files, line by line.

    Returns `signatures` by metric, and `systems`: for each file its `name`, and by metric its `score`. With
    several files there is also `ci`, half the width of the 95% interval, and for all but the first the
    `p_value` of a paired bootstrap test against that one. `src` is for COMET and metrics in Python, and `ref`
    may be None if no metric reads it.

    `comet`, `comet-kiwi` and `xcomet` run `comet_program`, by default the `comet-score` on PATH, with the
    metric's usual model or `comet_model`. `comet_device` is `cpu`, the default, or `cuda`.
    """
    chosen = set_up_comet(
        checked_metrics(metrics), comet_model, comet_program, comet_batch_size, comet_device
    )
    hyps, refs, srcs = _names(hyp), _names(ref or ()), _names(src or ())
    if not (chosen and hyps):
        raise UserError("name at least one --hyp and one metric")
    if (tokenize and "bleu" not in chosen) or (lowercase and not {"bleu", "chrf"} & chosen.keys()):
        raise UserError(f"--{'tokenize' if tokenize else 'lowercase'} has no effect on these metrics")
    _check_files(chosen, refs, srcs)
    check_scorers(chosen.values())
    lines = _read_alike([*refs, *srcs, *hyps])
    _warn_of_unseen_differences({name: lines[name] for name in (*refs, *hyps)})
    outputs, references = [lines[each] for each in hyps], [lines[each] for each in refs]
    reference, sources = next(iter(references), None), lines[srcs[0]] if srcs else None
    systems: list[dict[str, Any]] = [{"name": each} for each in hyps]
    signatures = {}
    for key, spec in chosen.items():
        if spec in CORPUS_METRICS:
            metric = sacrebleu_metric(key, references[0], tgt_lang, lowercase=lowercase, tokenize=tokenize)
            signatures[key], found = _by_sacrebleu(metric, outputs, references)
        elif isinstance(spec, Comet):
            test = f"|bs:{RESAMPLES}|seed:{SEED}" * (len(hyps) > 1)
            signatures[key] = f"nrefs:{spec.needs_reference:d}{test}|model:{spec.model}"
            found = paired_means(segment_scores(spec, lines[srcs[0]], outputs, reference))
        elif is_corpus_function(spec):
            found = _by_function(CorpusFunction(spec), outputs, reference, sources)
        else:
            found = paired_means([_line_scores(spec, name, lines[name], reference, sources) for name in hyps])
        for system, figures in zip(systems, found, strict=True):
            system[key] = {name: float(each) for name, each in figures.items() if each is not None}
    return {"lines": len(outputs[0]), "signatures": signatures, "systems": systems}


def _check_files(metrics: dict[str, Any], refs: list[str], srcs: list[str]) -> None:
    for key, spec in metrics.items():
        if isinstance(spec, dict):
            raise UserError(f"{spec} scores a model's replies; give it to `evaluate`")
        if needs_reference(spec) and not refs:
            raise UserError(f"{key} reads references; name them with --ref")
        if needs_source(spec) and not srcs:
            raise UserError(f"{key} reads the sources; name them with --src")
        if needs_reference(spec) and len(refs) > 1 and spec not in CORPUS_METRICS:
            raise UserError(f"{key} takes one reference; leave out the others")
    # A reward may find either among its **kwargs.
    if not any(is_code(each) and not is_corpus_function(each) for each in metrics.values()):
        for flag, files, needs in (("--ref", refs, needs_reference), ("--src", srcs, needs_source)):
            if files and not any(map(needs, metrics.values())):
                logger.warning("%s has no effect: none of these metrics reads it", flag)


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
        raise UserError(f"{names[0]} holds no text")
    count = max(
        count, min(map(len, lines.values())) if any(any(each[count:]) for each in lines.values()) else 0
    )
    for name, own in lines.items():
        if len(own) < count or any(own[count:]):
            sizes = f"{name} has {len(own):,} lines, and {names[0]} has {len(lines[names[0]]):,}"
            raise UserError(f"{sizes}; the files must match line for line")
    return {name: own[:count] for name, own in lines.items()}


def _warn_of_unseen_differences(files: dict[str, list[str]]) -> None:
    """The text is scored as it is, since a signature promises the score that sacreBLEU itself gives."""
    texts = {name: "\n".join(lines) for name, lines in files.items()}
    characters = {name: set(text) for name, text in texts.items()}
    for name, text in texts.items():
        composed = set(unicodedata.normalize("NFC", text)) - characters[name]
        if other := next((each for each in texts if composed & characters[each]), None):
            message = "%s writes %s as several code points, and %s as one, so they never match; %s"
            logger.warning(
                message, name, min(composed & characters[other]), other, "save both as Unicode NFC"
            )
        if control := _CONTROL.search(text):
            message = "%s:%d: has the control character U+%04X, which is scored as text; remove it"
            logger.warning(message, name, text.count("\n", 0, control.start()) + 1, ord(control[0]))


def _by_sacrebleu(
    metric: Any, outputs: list[list[str]], references: list[list[str]]
) -> tuple[str, list[dict[str, Any]]]:
    if len(outputs) == 1:
        figure = metric.corpus_score(outputs[0], references).score
        return metric.get_signature().format(), [{"score": figure}]
    from sacrebleu.significance import PairedTest

    named: Any = [(str(number), each) for number, each in enumerate(outputs)]
    signatures, results = PairedTest(named, {"metric": metric}, references, "bs", RESAMPLES)()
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
    spec: str, name: str, outputs: list[str], references: list[str] | None, sources: list[str] | None
) -> NDArray[np.float64]:
    """NaN where a function gives None."""
    import torch

    from trainkit.evaluation import TRAINER_ARGUMENTS
    from trainkit.rewards import Sample, check_arguments, load_rewards

    if spec == "final_number" and None in (numbers := list(map(final_number, references or ()))):
        raise UserError(
            f"reference {numbers.index(None) + 1} ends in no plain number, which final_number needs"
        )
    [reward] = load_rewards([spec], torch.device("cpu"), "--metrics")
    check_arguments([spec], (), "--metrics")
    absent = [None] * len(outputs)
    samples = [
        Sample(
            output,
            [],
            False,
            {"prompt": source, "reference": reference, "columns": {}, "where": f"{name}:{number}"},
        )
        for number, (output, reference, source) in enumerate(
            zip(outputs, references or absent, sources or [""] * len(outputs), strict=True), 1
        )
    ]
    starts = range(0, len(samples), _LINES_IN_A_CALL)
    values = np.concatenate([reward(samples[at : at + _LINES_IN_A_CALL], TRAINER_ARGUMENTS) for at in starts])
    if np.isnan(values).all():
        raise UserError(f"{spec} gives None for every line of {name}")
    return values


def _by_function(
    function: CorpusFunction,
    outputs: list[list[str]],
    references: list[str] | None,
    sources: list[str] | None,
) -> list[dict[str, Any]]:
    """A function that scores each line is called once for a system, and any other for each resample too."""
    found = [function(each, references, sources) for each in outputs]
    if all(isinstance(each, list) for each in found):
        return paired_means(found)

    def scores_of(drawn: Indices) -> list[float]:
        shared = [texts and [texts[at] for at in drawn] for texts in (references, sources)]
        return [float(np.nanmean(function([each[at] for at in drawn], *shared))) for each in outputs]

    return paired_test([float(np.nanmean(each)) for each in found], len(outputs[0]), scores_of)
