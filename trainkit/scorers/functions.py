"""Metrics in Python that take all `hypotheses` at once, where a reward takes a few `completions`."""

import inspect
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any

from trainkit.config.sections.metrics import is_code
from trainkit.errors import RewardError, UserError
from trainkit.user_code import describe_failure, load_named

_ARGUMENTS = ("hypotheses", "references", "sources")


def parameters_of(spec: Any) -> Collection[str]:
    """The names that a `FILE.py:NAME` takes. Any other metric has none."""
    function = load_named(spec) if is_code(spec) else None
    return inspect.signature(function).parameters.keys() if callable(function) else ()


def is_corpus_function(spec: Any) -> bool:
    """A reward may take a table's column that is called `hypotheses`."""
    names = parameters_of(spec)
    return "hypotheses" in names and "completions" not in names


@dataclass(frozen=True)
class CorpusFunction:
    """`spec` is its `FILE.py:NAME`."""

    spec: str

    @cached_property
    def _function(self) -> Any:
        return load_named(self.spec)

    def check(self) -> None:
        for name, each in inspect.signature(self._function).parameters.items():
            is_optional = each.default is not each.empty or each.kind in (
                each.VAR_KEYWORD,
                each.VAR_POSITIONAL,
            )
            if not (is_optional or name in _ARGUMENTS):
                raise UserError(f"{self.spec} takes `{name}`, but gets only {', '.join(_ARGUMENTS)}")

    def __call__(
        self, hypotheses: Sequence[str], references: Sequence[str] | None, sources: Sequence[str] | None
    ) -> float | list[float]:
        """The corpus's score, or each line's, with NaN for None."""
        named = inspect.signature(self._function).parameters
        texts = zip(_ARGUMENTS, (hypotheses, references, sources), strict=True)
        try:
            found = self._function(**{key: list(each) for key, each in texts if key in named and each})
            found = _plain(found)
        except Exception as error:
            file = Path(self.spec.rpartition(":")[0]).resolve()
            raise RewardError(f"the metric {self.spec} raised {describe_failure(error, file)}") from error
        if _is_number(found):
            return float(found)
        if isinstance(found, list | tuple) and len(found) == len(hypotheses):
            values = list(map(_plain, found))
            if all(each is None or _is_number(each) for each in values) and set(values) != {None}:
                return [math.nan if each is None else float(each) for each in values]
        wanted = f"a finite number, or one for each of the {len(hypotheses):,} lines"
        raise RewardError(f"the metric {self.spec} must return {wanted}, and returned {found!r:.80}")


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and math.isfinite(value)
