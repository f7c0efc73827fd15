"""How metrics and rewards are written, and the key that each gets in a validation row.

Nothing here runs the Python that a name points to, so a stored recipe can be checked safely.
"""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePath
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, WithJsonSchema

from trainkit.config.loading.diagnostics import check_choice
from trainkit.user_code import NAMED_CODE

CORPUS_METRICS = ("bleu", "chrf", "ter")
"""sacreBLEU's scores of a whole corpus."""
ANSWER_METRICS = ("exact_match", "final_number")
NAMED_METRICS = (*CORPUS_METRICS, *ANSWER_METRICS)
COMET_MODELS = {
    "comet": "Unbabel/wmt22-comet-da",
    "comet-kiwi": "Unbabel/wmt22-cometkiwi-da",
    "xcomet": "Unbabel/XCOMET-XL",
}
"""The metrics that COMET's program computes, each with its default model."""
BUILT_IN_METRICS = (*NAMED_METRICS, *COMET_MODELS)
CRITERIA = ("ppl", "accuracy", *BUILT_IN_METRICS, "loss", "reward", "rewards/accuracies")

_CODE = "FILE.py:NAME"
_ROW_KEYS = (
    # A function that is called `comet` keeps that key.
    *(each for each in CRITERIA if each not in COMET_MODELS),
    *("event", "step", "corpus", "nll", "perplexity", "tokens", "note", "prompts", "truncated"),
    *("bleu_signature", "kl", "margin", "mean_reward", "reward_std", "regex", "model"),
)


@dataclass(frozen=True)
class Comet:
    """One of `COMET_MODELS`, with the `comet_` settings that it is run with."""

    name: str
    model: str
    program: str = "comet-score"
    batch_size: int = 16
    device: str = "cpu"

    @property
    def needs_reference(self) -> bool:
        return self.name != "comet-kiwi"


def comet_names(metrics: dict[str, Any]) -> list[str]:
    return [each for each in metrics.values() if isinstance(each, str) and each in COMET_MODELS]


def with_comet(metrics: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Replaces each of COMET's names by a `Comet`. A setting of None keeps its default."""
    given = {key: each for key, each in settings.items() if each is not None}
    names = comet_names(metrics)
    return {
        key: Comet(spec, **{"model": COMET_MODELS[spec], **given}) if spec in names else spec
        for key, spec in metrics.items()
    }


def is_reward_mapping(written: Any) -> bool:
    """Whether it is `{regex: PATTERN}` or `{model: MODEL}`. A faulty pattern raises ValueError."""
    if not (isinstance(written, dict) and list(written) in (["regex"], ["model"])):
        return False
    if not all(isinstance(each, str) for each in written.values()):
        return False
    try:
        re.compile(written.get("regex", ""))
    except re.error as error:
        raise ValueError(f"is no regular expression: {error}") from error
    return True


def is_code(written: Any) -> bool:
    return isinstance(written, str) and bool(NAMED_CODE.fullmatch(written))


def is_metric(written: Any) -> bool:
    is_named = isinstance(written, str) and written.lower() in BUILT_IN_METRICS
    return is_named or is_code(written) or is_reward_mapping(written)


def metrics_by_key(written: Iterable[Any]) -> dict[str, Any]:
    """Each metric once, by its key in a row. A key that repeats is numbered."""
    metrics, seen = dict[str, Any](), Counter[str]()
    for each in written:
        spec = each if isinstance(each, dict) or is_code(each) else each.lower()
        if spec not in metrics.values():
            key = _key_of(spec)
            while key in metrics:
                seen[_key_of(spec)] += 1
                key = f"{_key_of(spec)}_{seen[_key_of(spec)] + 1}"
            metrics[key] = spec
    return metrics


def _key_of(spec: Any) -> str:
    if isinstance(spec, dict):
        return str(next(iter(spec)))
    if not (code := NAMED_CODE.fullmatch(spec)):
        return str(spec)
    # A function called `accuracy` must not take the place of the token accuracy.
    return f"{PurePath(code['file']).name}:{code['name']}" if code["name"] in _ROW_KEYS else code["name"]


def validation_metrics(listed: Iterable[Any], criterion: str) -> dict[str, Any]:
    """Those of `valid_metrics`, and the criterion if it is one too."""
    metrics = metrics_by_key(listed)
    is_further = criterion not in metrics and is_metric(criterion)
    return metrics_by_key([*metrics.values(), criterion]) if is_further else metrics


def criterion_key(criterion: str, metrics: dict[str, Any]) -> str:
    """The key in a row of the score that picks the best step."""
    key = next((key for key, spec in metrics.items() if spec == criterion), criterion)
    return "perplexity" if key == "ppl" else key


# Recipes spell sacreBLEU's and COMET's metrics in capitals, as eole does.
_SPELLINGS = {name: name if name in ANSWER_METRICS else name.upper() for name in BUILT_IN_METRICS}


def _checked_metric(written: Any) -> Any:
    if not is_metric(written):
        check_choice("", [*_SPELLINGS.values(), _CODE, "{regex: PATTERN}", "{model: MODEL}"])
    return _SPELLINGS.get(written.lower(), written) if isinstance(written, str) else written


def _criterion(written: Any) -> Any:
    """Any other name is kept as it is written, since it may be that of a function in `valid_metrics`."""
    name = written.lower().replace("perplexity", "ppl") if isinstance(written, str) else None
    return name if name in CRITERIA else written


Metric = Annotated[
    Any,
    AfterValidator(_checked_metric),
    WithJsonSchema(
        {
            "anyOf": [
                {"enum": list(_SPELLINGS.values()), "type": "string"},
                {"type": "string", "pattern": r"\.py:\w+$"},
                {"type": "object"},
            ]
        }
    ),
]
Criterion = Annotated[
    str,
    BeforeValidator(_criterion),
    WithJsonSchema({"anyOf": [{"enum": list(CRITERIA), "type": "string"}, {"type": "string"}]}),
]
