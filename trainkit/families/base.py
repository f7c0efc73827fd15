"""What a family is, and the helper with which it reads a config.json."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from trainkit.options import MAX_LAYERS, MAX_VOCABULARY
from trainkit.specs.model import ModelSpec

# Reads the values of a published config.json, and gathers all that is wrong with them.


class ConfigReader:
    """A value that is refused reads as a harmless stand-in, so that the other keys are checked too."""

    def __init__(self, given: Mapping[str, Any], defaults: Mapping[str, Any], prefix: str = "") -> None:
        self.given = given
        self.problems: dict[str, str] = {}
        self._values = {**defaults, **given}
        self._prefix = prefix

    def within(self, key: str, defaults: Mapping[str, Any]) -> "ConfigReader":
        """The mapping under `key`. Its problems join these."""
        given = self.get(key) or {}
        if not isinstance(given, Mapping):
            self.refuse(key, "must be a mapping")
            given = {}
        inner = ConfigReader(given, defaults, f"{self._prefix}{key}.")
        inner.problems = self.problems
        return inner

    def get(self, key: str) -> Any:
        return self._values.get(key)

    def refuse(self, key: str, reason: str) -> None:
        shown = json.dumps(self.get(key), default=str) if key in self._values else "(missing)"
        shown = shown if len(shown) <= 60 else f"{shown[:57]}..."
        self.problems.setdefault(self._prefix + key, f"{shown} {reason}")

    def require(self, key: str, value: Any, feature: str) -> None:
        """Refuses any other value, as one that asks for `feature`."""
        if self._values.get(key, value) != value:
            self.refuse(key, f"asks for {feature}, which trainkit does not implement")

    def whole(self, key: str, unset: int | None = None, *, least: int = 1) -> int:
        value = self.get(key)
        if value is None and unset is not None:
            return unset
        most = MAX_LAYERS if "layer" in key else MAX_VOCABULARY if key == "vocab_size" else math.inf
        if type(value) is not int or value < least:
            self.refuse(key, f"must be a whole number, {least} or more")
        elif value > most:
            self.refuse(key, f"is over {most:,}, which no model has")
        else:
            return value
        return 1

    def positive(self, key: str) -> float:
        value = self.get(key)
        if type(value) in (int, float) and 0 < value < math.inf:
            return float(value)
        self.refuse(key, "must be a number above 0")
        return 1.0

    def positive_or_none(self, key: str) -> float | None:
        return None if self.get(key) is None else self.positive(key)

    def rate(self, key: str) -> float:
        value = self.get(key) or 0.0
        if type(value) in (int, float) and 0 <= value < 1:
            return float(value)
        self.refuse(key, "must be a number from 0 to below 1")
        return 0.0

    def flag(self, key: str) -> bool:
        if self.get(key) not in (True, False, None):
            self.refuse(key, "must be true or false")
        return bool(self.get(key))

    def choice(self, key: str, meanings: Mapping[str, Any]) -> Any:
        value = self.get(key)
        if isinstance(value, str) and value in meanings:
            return meanings[value]
        self.refuse(key, f"is not implemented; trainkit has {', '.join(meanings)}")
        return next(iter(meanings.values()))

    def divisor(self, key: str, of: str) -> int:
        """A whole number that divides the one under `of`."""
        part, total = self.whole(key), self.whole(of)
        if total % part and of not in self.problems:
            self.refuse(key, f"does not divide {of} ({total})")
        return part


# transformers' names, and ours. Where several mean the same, the first is the one that is written.
PLAIN_ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu-tanh",
    "gelu_pytorch_tanh": "gelu-tanh",
    "gelu_fast": "gelu-tanh",
    "silu": "silu",
    "swish": "silu",
}
GATED_ACTIVATIONS = {"silu": "gated-silu", "swish": "gated-silu", "gelu": "gated-gelu"}

PROJECTIONS = {"q_proj": "linear_query", "k_proj": "linear_keys", "v_proj": "linear_values"}


@dataclass(frozen=True)
class HFModelConfig:
    """`vocabulary_size` counts the table's rows. `notices` name regularisers that are not carried over."""

    architecture: ModelSpec
    vocabulary_size: int
    dropout: float
    attention_dropout: float
    notices: tuple[str, ...] = ()
    activation_dropout: float = 0.0


@dataclass(frozen=True)
class WeightMap:
    """A published module, and the native ones that share its outputs equally, in order.

    A `transposed` module stores its matrix as [inputs, outputs].
    """

    published: str
    native: tuple[str, ...]
    transposed: bool = False


@dataclass(frozen=True)
class Family(ABC):
    """`defaults` are transformers' values for missing keys. `aliases` are its second names for keys."""

    model_type: str
    model_class: str
    defaults: Mapping[str, Any]
    aliases: Mapping[str, str] = field(default_factory=dict)

    @abstractmethod
    def read(self, settings: ConfigReader) -> HFModelConfig:
        """The result means nothing if `settings` has problems afterwards."""

    @abstractmethod
    def write(self, architecture: ModelSpec, config: dict[str, Any]) -> None:
        """Puts into `config` as much of the architecture as this family can say."""

    @abstractmethod
    def linear_weight_maps(self, architecture: ModelSpec) -> Iterator[WeightMap]: ...

    @abstractmethod
    def other_weight_maps(self, architecture: ModelSpec) -> Iterator[WeightMap]:
        """Tables and norms. Of tied tables, the one that transformers saves comes first."""


def weight_maps_under(published: str, native: str, names: Mapping[str, str]) -> Iterator[WeightMap]:
    return (WeightMap(f"{published}.{theirs}", (f"{native}.{ours}",)) for theirs, ours in names.items())


def write_activation(config: dict[str, Any], key: str, meanings: Mapping[str, str], activation: str) -> None:
    names = [name for name, meaning in meanings.items() if meaning == activation]
    if names and config.get(key) not in names:
        config[key] = names[0]
