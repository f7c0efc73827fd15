"""`Family`, which describes one Hugging Face architecture, and the config.json reader that it uses."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from trainkit.options import MAX_LAYERS, MAX_VOCABULARY
from trainkit.specs.model import ModelSpec
from trainkit.specs.modules import modules_of

# transformers' name -> the native one. Where several mean the same, an export writes the first.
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

QKV = ("self_attn.linear_query", "self_attn.linear_keys", "self_attn.linear_values")


@dataclass(frozen=True)
class HFModelConfig:
    """What a config.json describes. `notices` name the regularization that training does not carry over."""

    architecture: ModelSpec
    vocabulary_size: int
    dropout: float
    attention_dropout: float
    notices: tuple[str, ...] = ()
    activation_dropout: float = 0.0


@dataclass(frozen=True)
class WeightMap:
    """A Hugging Face module and its native modules. Several split a fused layer's outputs equally, in order.

    A `transposed` module stores its matrix as [inputs, outputs].
    """

    hf: str
    native: tuple[str, ...]
    transposed: bool = False


@dataclass(frozen=True)
class GGUFArchitecture:
    """The llama.cpp architecture that runs a family."""

    name: str
    activation: str = "gated-silu"
    """The only one that it computes."""
    interleaved_rope: bool = False
    """Whether it rotates neighbouring channels, where transformers pairs a head's two halves."""
    llama3_scaling: bool = False
    block_tensors: Mapping[str, str] = field(default_factory=dict)
    """Native module -> tensor name, where that is not Llama's. Modules that share a name are fused."""


@dataclass(frozen=True, kw_only=True)
class Family:
    """One `model_type` of transformers. Defining it in a module of this package registers it."""

    model_type: str
    model_class: str
    defaults: Mapping[str, Any]
    """The values that transformers gives to the keys that a config.json leaves out."""
    from_hf: Callable[["ConfigReader"], HFModelConfig]
    """Reads a config.json, and rejects through the reader each value that trainkit cannot compute."""
    to_hf: Callable[[ModelSpec, dict[str, Any]], None]
    """Updates a config.json in place. It need check nothing: the result is read back and compared."""
    weights: Mapping[str, str]
    """Hugging Face path -> native path, of each list of blocks and each module outside them.

    Of tied modules, the one that transformers saves comes first.
    """
    block_weights: Mapping[str, str | tuple[str, ...]]
    """The same within a block, with a tuple for a fused layer. Modules that a model lacks are skipped."""
    tiny: Mapping[str, Any]
    """The config of the tests' model: 2 layers, 64 wide, 4 heads and 256 positions."""
    gguf: GGUFArchitecture | None = None
    transposed: bool = False
    """Whether the blocks' linear layers are transformers' Conv1D, with matrices of [inputs, outputs]."""
    key_aliases: Mapping[str, str] = field(default_factory=dict)
    """The `attribute_map` of transformers' config class."""

    @property
    def is_encoder_decoder(self) -> bool:
        return bool(self.defaults.get("is_encoder_decoder"))

    def weight_maps(self, architecture: ModelSpec, *, linear: bool) -> list[WeightMap]:
        """The model's linear layers, or else its embeddings and norms, in the order of an export's file."""
        stacks = {f"{name}.layers": stack for name, stack in architecture.stacks.items()}
        outer = [WeightMap(hf, (native,)) for hf, native in self.weights.items()]
        inner = [
            WeightMap(
                f"{hf}.{layer}.{name}",
                tuple(f"{native}.{layer}.{part}" for part in _as_tuple(parts)),
                linear and self.transposed,
            )
            for hf, native in self.weights.items()
            if native in stacks
            for layer in range(stacks[native].layers)
            for name, parts in self.block_weights.items()
        ]
        wanted = {path for path, kind in modules_of(architecture).items() if (kind == "linear") == linear}
        return [each for each in (inner + outer if linear else outer + inner) if each.native[0] in wanted]

    def module_aliases(self) -> dict[str, set[str]]:
        """For each part of a Hugging Face path, such as `q_proj`, the parts of native paths that it means."""
        pairs = [(hf.split(".")[-1], native.split(".")[-1]) for hf, native in self.weights.items()]
        for hf, parts in self.block_weights.items():
            for native in _as_tuple(parts):
                pairs += zip(hf.split(".")[::-1], native.split(".")[::-1], strict=False)
        return {name: {native for hf, native in pairs if hf == name} for name, _ in pairs}


def _as_tuple(parts: str | tuple[str, ...]) -> tuple[str, ...]:
    return (parts,) if isinstance(parts, str) else parts


class ConfigReader:
    """Reads typed values from a config.json, and collects their `problems`.

    A rejected value reads as a harmless placeholder, so that one error can list every bad key.
    """

    def __init__(self, given: Mapping[str, Any], defaults: Mapping[str, Any], prefix: str = "") -> None:
        self.given = given
        self.problems: dict[str, str] = {}
        self._values = {**defaults, **given}
        self._read: set[str] = set()
        self._prefix = prefix

    def section(self, key: str, defaults: Mapping[str, Any]) -> "ConfigReader":
        """A reader of the mapping under `key`, which shares this one's `problems`."""
        given = self.get(key) or {}
        if not isinstance(given, Mapping):
            self.reject(key, "must be a mapping")
            given = {}
        inner = ConfigReader(given, defaults, f"{self._prefix}{key}.")
        inner.problems = self.problems
        return inner

    def get(self, key: str) -> Any:
        self._read.add(key)
        return self._values.get(key)

    def unread_dropout(self) -> list[str]:
        """A notice for each dropout rate above 0 that the family has not read."""
        rates = {key: each for key, each in self._values.items() if key.endswith(("dropout", "drop"))}
        return [
            f"{key} ({each}) is not carried over"
            for key, each in rates.items()
            if each and key not in self._read
        ]

    def reject(self, key: str, reason: str) -> None:
        shown = json.dumps(self.get(key), default=str) if key in self._values else "(missing)"
        shown = shown if len(shown) <= 60 else f"{shown[:57]}..."
        self.problems.setdefault(self._prefix + key, f"{shown} {reason}")

    def check_equal(self, key: str, value: Any, feature: str) -> None:
        """Rejects any other value, as a request for the unsupported `feature`."""
        if self._values.get(key, value) != value:
            self.reject(key, f"asks for {feature}, which trainkit does not implement")

    def integer(self, key: str, unset: int | None = None, *, minimum: int = 1) -> int:
        value = self.get(key)
        if value is None and unset is not None:
            return unset
        maximum = MAX_LAYERS if "layer" in key else MAX_VOCABULARY if key == "vocab_size" else math.inf
        if type(value) is not int or value < minimum:
            self.reject(key, f"must be a whole number, {minimum} or more")
        elif value > maximum:
            self.reject(key, f"is over {maximum:,}, which no model has")
        else:
            return value
        return 1

    def positive(self, key: str) -> float:
        value = self.get(key)
        if type(value) in (int, float) and 0 < value < math.inf:
            return float(value)
        self.reject(key, "must be a number above 0")
        return 1.0

    def positive_or_none(self, key: str) -> float | None:
        return None if self.get(key) is None else self.positive(key)

    def rate(self, key: str) -> float:
        value = self.get(key) or 0.0
        if type(value) in (int, float) and 0 <= value < 1:
            return float(value)
        self.reject(key, "must be a number from 0 to below 1")
        return 0.0

    def flag(self, key: str) -> bool:
        if self.get(key) not in (True, False, None):
            self.reject(key, "must be true or false")
        return bool(self.get(key))

    def choice(self, key: str, meanings: Mapping[str, Any]) -> Any:
        value = self.get(key)
        if isinstance(value, str) and value in meanings:
            return meanings[value]
        self.reject(key, f"is not implemented; trainkit has {', '.join(meanings)}")
        return next(iter(meanings.values()))

    def divisor(self, key: str, of: str) -> int:
        """An integer that divides the one under the key `of`."""
        part, total = self.integer(key), self.integer(of)
        if total % part and of not in self.problems:
            self.reject(key, f"does not divide {of} ({total})")
        return part


def write_activation(config: dict[str, Any], key: str, meanings: Mapping[str, str], activation: str) -> None:
    """Sets `key` to a name of `activation`, unless it holds one already."""
    names = [name for name, meaning in meanings.items() if meaning == activation]
    if names and config.get(key) not in names:
        config[key] = names[0]
