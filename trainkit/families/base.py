"""`Family`, which describes one Hugging Face architecture, and the config.json reader that it uses."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from trainkit.options import MAX_EXPERTS, MAX_LAYERS, MAX_VOCABULARY
from trainkit.specs.model import ModelSpec, StackConfig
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
GATED_ACTIVATIONS = {
    "silu": "gated-silu",
    "swish": "gated-silu",
    "gelu": "gated-gelu",
    "gelu_pytorch_tanh": "gated-gelu-tanh",
    "gelu_new": "gated-gelu-tanh",
}

QKV = ("self_attn.linear_query", "self_attn.linear_keys", "self_attn.linear_values")

# Keys that transformers obeys in a model of any family, and the feature that each asks for when it is set.
_ABSENT_FEATURES = {
    "quantization_config": "quantized weights (start from the unquantized model)",
    "add_cross_attention": "added cross-attention",
    "tie_encoder_decoder": "an encoder that shares the decoder's weights",
    "pruned_heads": "pruned heads",
    "per_layer_config": "layers that differ from each other",
    "attention_chunk_size": "attention in chunks",
    "transformers_weights": "weights under another file name",
}

BlockWeights = Mapping[str, str | tuple[str, ...]]


UNRUN_CODE = "The model's remote code is not run; transformers' own class for its model_type stands for it"


@dataclass(frozen=True)
class HFModelConfig:
    """What a config.json describes. `notices` name what training does not carry over."""

    architecture: ModelSpec
    vocabulary_size: int
    dropout: float
    attention_dropout: float
    notices: tuple[str, ...] = ()
    activation_dropout: float = 0.0
    embedding_dropout: float | None = None
    """None is the same as `dropout`."""
    router_aux_loss_coef: float = 0.0


@dataclass(frozen=True)
class WeightMap:
    """A Hugging Face module and its native modules. Several are the parts of a fused layer's outputs.

    `formats/hf/fusing.py` takes a stored tensor apart, and puts it together.
    """

    hf: str
    native: tuple[str, ...]
    transposed: bool = False
    """Whether its matrix is stored as [inputs, outputs]."""
    shares: tuple[int, ...] = ()
    """The parts' sizes, relative to each other. Empty if they are equal."""
    groups: int = 1
    """The outputs are this many groups, such as heads, and each holds its share of every part."""
    stacked: int = 0
    """The number of experts, if the matrix is stored as [experts, outputs of one, inputs]."""
    is_parameter: bool = False
    """Whether `hf` names the tensor itself, and not a module with a `weight`."""

    def tensor_name(self, kind: str = "weight") -> str:
        return self.hf if self.is_parameter else f"{self.hf}.{kind}"

    def rows(self, module: str, outputs: int) -> list[range]:
        """Where a native module's rows are among all `outputs`, with one range for each group."""
        shares, index = self.shares or (1,) * len(self.native), self.native.index(module)
        size = outputs // self.groups
        start, stop = (size * sum(shares[:each]) // sum(shares) for each in (index, index + 1))
        return [range(first + start, first + stop) for first in range(0, outputs, size)]


@dataclass(frozen=True)
class GGUFArchitecture:
    """The llama.cpp architecture that runs a family, as it differs from a plain Llama.

    Settings are fields of `ModelSpec`, `StackConfig` or `RopeConfig`. GGUF export refuses a model that sets
    any other field.
    """

    name: str
    options: tuple[str, ...] = ()
    """The settings that it takes from the file, beside the sizes."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """The settings that it hard-codes."""
    required: Mapping[str, Any] = field(default_factory=dict)
    """The `options` that it cannot turn off, with its defaults."""
    rope_scalings: tuple[str, ...] = ("linear", "yarn")
    interleaved_rope: bool = False
    """Whether it rotates neighbouring channels, where transformers pairs a head's two halves."""
    slides: bool = False
    """Whether it has sliding windows. They are on all layers but the last of each period."""
    plain_local_rope: bool = False
    """Whether the layers with a window never scale their RoPE."""
    nope_period: int = 0
    """The last of each this many layers has no RoPE."""
    scales_embeddings: bool = False
    """Whether it multiplies them by sqrt(hidden_size)."""
    depth_of_27b: int = 0
    """With this many layers, it scales scores by 1 / sqrt(hidden_size / heads), whatever a head's width."""
    needs_head: bool = False
    """Whether the file must hold the output layer even if that is tied."""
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
    block_weights: BlockWeights
    """The same within a block, with a tuple for a fused layer. Modules that a model lacks are skipped.

    A `*` is an expert's number. If only the native side has one, the experts are stacked in one tensor.
    """
    tiny: Mapping[str, Any]
    """The config of the tests' model: 2 layers, 64 wide, 4 heads and 256 positions."""
    gguf: GGUFArchitecture | None = None
    transposed: bool = False
    """Whether the blocks' linear layers are transformers' Conv1D, with matrices of [inputs, outputs]."""
    key_aliases: Mapping[str, str] = field(default_factory=dict)
    """The `attribute_map` of transformers' config class."""
    fuses_by_head: bool = False
    """Whether a fused layer holds one head's query, key and value rows, and then the next head's."""
    memory_weights: Mapping[str, str] | None = None
    """`weights` as transformers 5 names them in memory, if that differs. It can save these names too."""
    memory_block_weights: BlockWeights | None = None
    headless_class: str | None = None
    """The class without a head, if published models that are tied name that one."""
    carried: tuple[str, ...] = ()
    """The modules beside the text model, such as a vision tower, which pass through to an export."""

    @property
    def is_encoder_decoder(self) -> bool:
        return bool(self.defaults.get("is_encoder_decoder"))

    def weight_maps(
        self, architecture: ModelSpec, *, linear: bool, in_memory: bool = False
    ) -> list[WeightMap]:
        """The model's linear layers, or else its embeddings, norms and routers, in an export's order."""
        weights = (in_memory and self.memory_weights) or self.weights
        stacks = {f"{name}.layers": stack for name, stack in architecture.stacks.items()}
        outer = [WeightMap(hf, (native,)) for hf, native in weights.items()]
        inner = [
            each
            for hf, native in weights.items()
            if native in stacks
            for layer in range(stacks[native].layers)
            for each in self._block_maps(
                f"{hf}.{layer}", f"{native}.{layer}", stacks[native], linear and self.transposed, in_memory
            )
        ]
        wanted = {path for path, kind in modules_of(architecture).items() if (kind == "linear") == linear}
        return [each for each in (inner + outer if linear else outer + inner) if each.native[0] in wanted]

    def _block_maps(
        self, hf_block: str, block: str, stack: StackConfig, transposed: bool, in_memory: bool
    ) -> Iterator[WeightMap]:
        numbers = [str(each) for each in range(stack.num_experts)]
        for name, parts in ((in_memory and self.memory_block_weights) or self.block_weights).items():
            hf, native = f"{hf_block}.{name}", tuple(f"{block}.{part}" for part in _as_tuple(parts))
            if parts == QKV:
                shares = (stack.heads, stack.key_heads, stack.key_heads)
                yield WeightMap(hf, native, transposed, shares, stack.heads if self.fuses_by_head else 1)
            elif "*" not in native[0]:
                yield WeightMap(hf, native, transposed)
            elif "*" in hf:
                for number in numbers:
                    yield WeightMap(
                        hf.replace("*", number), tuple(each.replace("*", number) for each in native)
                    )
            elif numbers:
                native = tuple(each.replace("*", number) for number in numbers for each in native)
                yield WeightMap(hf, native, stacked=len(numbers), is_parameter=in_memory)

    def module_aliases(self) -> dict[str, set[str]]:
        """For each part of a Hugging Face path, such as `q_proj`, the parts of native paths that it means."""
        outer = [*self.weights.items(), *(self.memory_weights or {}).items()]
        pairs = [(hf.split(".")[-1], native.split(".")[-1]) for hf, native in outer]
        for hf, parts in [*self.block_weights.items(), *(self.memory_block_weights or {}).items()]:
            for native in _as_tuple(parts):
                ends = (0, -1) if "." in hf and "." in native else (-1,)
                pairs += [(hf.split(".")[end], native.split(".")[end]) for end in ends]
        return {name: {native for hf, native in pairs if hf == name} for name, _ in pairs}

    def read(self, reader: "ConfigReader") -> HFModelConfig:
        """Checks the keys that any family has, and reads this one's."""
        classes = reader.get("architectures") or []
        # The first conversions of Llama spell it LLaMA.
        known = {each.lower() for each in (self.model_class, self.headless_class) if each}
        if not isinstance(classes, list) or any(str(name).lower() not in known for name in classes):
            reader.reject("architectures", f"is another kind of model; trainkit runs {self.model_class}")
        remote = reader.section("auto_map", {}).given
        coded = [str(each).rpartition(".")[2] for key, each in remote.items() if key.startswith("AutoModel")]
        # Phi-3 was published with a copy of the code that transformers has had since.
        if coded and self.model_class not in coded:
            hint = f"the transformers back end would run it as a plain {self.model_class}"
            reader.reject("auto_map", f"points to remote code, which trainkit never runs; {hint}")
        if reader.flag("is_encoder_decoder") != self.is_encoder_decoder:
            reader.reject("is_encoder_decoder", "does not fit this family; remove it")
        for key, feature in _ABSENT_FEATURES.items():
            if reader.get(key):
                reader.check_equal(key, None, feature)
        reader.check_equal("is_causal", True, "a decoder that sees later tokens")
        for alias, key in self.key_aliases.items():
            if alias in reader.given and reader.get(alias) != reader.get(key):
                reader.reject(alias, f"is another name for {key} ({reader.get(key)}); keep {key} alone")
        parsed = self.from_hf(reader)
        return replace(
            parsed, notices=(*parsed.notices, *reader.unread_dropout(), *[UNRUN_CODE] * bool(coded))
        )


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

    def has_rejected(self, *keys: str) -> bool:
        """Whether any of those keys, or one under them, has a problem."""
        paths = tuple(f"{self._prefix}{key}." for key in keys)
        return any(f"{each}.".startswith(paths) for each in self.problems)

    def check_equal(self, key: str, value: Any, feature: str) -> None:
        """Rejects any other value, as a request for the unsupported `feature`."""
        if self._values.get(key, value) != value:
            self.reject(key, f"asks for {feature}, which trainkit does not implement")

    def integer(self, key: str, unset: int | None = None, *, minimum: int = 1) -> int:
        value = self.get(key)
        if value is None and unset is not None:
            return unset
        limits = {"layer": MAX_LAYERS, "experts": MAX_EXPERTS, "vocab_size": MAX_VOCABULARY}
        maximum = next((limit for word, limit in limits.items() if word in key), math.inf)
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

    def non_negative(self, key: str) -> float:
        return self.positive(key) if self.get(key) else 0.0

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
        if total % part and not self.has_rejected(of):
            self.reject(key, f"does not divide {of} ({total})")
        return part


def write_activation(config: dict[str, Any], key: str, meanings: Mapping[str, str], activation: str) -> None:
    """Sets `key` to a name of `activation`, unless it holds one already."""
    names = [name for name, meaning in meanings.items() if meaning == activation]
    if names and config.get(key) not in names:
        config[key] = names[0]
