"""What a family of published models is: a config translation and a table of module names."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from trainkit.config.model import ModelSpec
from trainkit.formats.families.settings import ConfigReader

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
