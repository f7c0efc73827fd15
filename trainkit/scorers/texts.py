"""What COMET and the corpus functions share: what they read, their checks, and a corpus's one score."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from trainkit.config.sections.metrics import NAMED_METRICS, Comet
from trainkit.scorers.comet import command_of, segment_scores, try_out
from trainkit.scorers.functions import CorpusFunction, is_corpus_function, parameters_of


def takes_texts(spec: Any) -> bool:
    return isinstance(spec, Comet) or is_corpus_function(spec)


def needs_reference(spec: Any) -> bool:
    if isinstance(spec, Comet):
        return spec.needs_reference
    name = "references" if is_corpus_function(spec) else "reference"
    return spec in NAMED_METRICS or name in parameters_of(spec)


def needs_source(spec: Any) -> bool:
    name = "sources" if is_corpus_function(spec) else "prompts"
    return isinstance(spec, Comet) or name in parameters_of(spec)


def check_scorers(specs: Iterable[Any]) -> None:
    """Refuses what cannot run, without scoring anything."""
    for spec in specs:
        if isinstance(spec, Comet):
            command_of(spec)
        elif is_corpus_function(spec):
            CorpusFunction(spec).check()


def try_scorers(specs: Iterable[Any]) -> None:
    """The check that takes too long for `check`, and may download a model."""
    for spec in specs:
        if isinstance(spec, Comet):
            try_out(spec)


def corpus_score(
    spec: Any,
    sources: Sequence[str],
    hypotheses: Sequence[str],
    references: Sequence[str],
    is_stopped: Callable[[], bool],
) -> float:
    if isinstance(spec, Comet):
        return float(np.mean(segment_scores(spec, sources, [hypotheses], references, is_stopped)))
    return float(np.nanmean(CorpusFunction(spec)(hypotheses, references, sources)))
