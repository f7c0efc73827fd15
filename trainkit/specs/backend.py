"""A model that the `transformers` back end runs, as plain data."""

from copy import deepcopy
from typing import Any, Literal

from trainkit.errors import UserError
from trainkit.options import Positive, Section, option
from trainkit.specs.block import BlockSpec, Kind
from trainkit.specs.model import ModelSpec

Backend = Literal["auto", "native", "transformers"]

Batching = Literal["packed", "padded", "single"]
"""How sequences share a forward pass: several in a row, one in each row and padded on the right, or never."""

Decoding = Literal["padded", "positions", "plain", "uncached"]
"""Which prompts share a cache: all, padded on the left, or those of one length, with `positions` or without.

An `uncached` model reads the full text again for each token.
"""

PREFIX = "hf."
"""Starts the path of each of transformers' modules, but for the token embeddings and the head."""


class Probed(Section):
    """What running the real model has shown. The defaults are the safe path."""

    version: str = option("", "The version of transformers that ran it.")
    has_own_head: bool = option(True, "Whether its logits are more than `LMHead` can express.")
    logit_scale: float = option(1.0, "Multiplies the head's output.")
    logit_softcap: float | None = option(None, "Then bounds it by a tanh, to this.")
    logit_bias: str | None = option(None, "The constant that is added to the head's output.")
    batching: Batching = option("single", "How sequences share a forward pass.")
    decoding: Decoding = option("uncached", "How prompts share a cache.")
    training_error: str | None = option(None, "How its forward pass fails in training mode, if it does.")


class TransformersSpec(ModelSpec):
    """The fields of `ModelSpec` only outline it: its stacks' depth and width, its positions and its ties."""

    config: dict[str, Any] = option(..., "Its config.json.")
    vocabulary_size: Positive = option(..., "The rows of its head under that config.")
    modules: dict[str, Kind] = option({}, "The modules that a recipe can name, in the model's order.")
    hf_paths: dict[str, str] = option({}, "transformers' paths of the token embeddings and the head.")
    transposed: list[str] = option([], "The linear layers that transformers holds as [inputs, outputs].")
    unadaptable: list[str] = option([], "The names of the blocks' matrices that no adapter reaches.")
    rates: dict[str, dict[str, float]] = option({}, "Its config's dropout rates, by the recipe's key.")
    needs_fp32: list[str] = option([], "The dtypes in which some of its weights must not be held.")
    probed: Probed | None = option(None, "Unset until the model has run.")

    @property
    def model_type(self) -> str:
        return str(self.config["model_type"])

    def hf_path(self, module: str) -> str:
        return self.hf_paths.get(module, module.removeprefix(PREFIX))

    def rate(self, key: str) -> float:
        """The one rate that stands for all of the config's under that key of a recipe."""
        return max(self.rates.get(key, {}).values(), default=0.0)

    def config_for(self, vocabulary_size: int) -> dict[str, Any]:
        """Its config.json, after any added tokens, and with the ties that it has now."""
        config = deepcopy(self.config)
        text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
        if added := vocabulary_size - self.vocabulary_size:
            text["vocab_size"] = text.get("vocab_size", self.vocabulary_size) + added
        # In an encoder-decoder the key may also turn a scale off. There, unequal weights untie themselves.
        if not (self.share_decoder_embeddings or self.encoder):
            config["tie_word_embeddings"] = text["tie_word_embeddings"] = False
        return config

    def blocks(self, stack: str) -> list[BlockSpec]:
        """None is native."""
        return []

    def lacks(self, what: str) -> str:
        return f"{what} needs the native back end, and this {self.model_type} model runs on transformers"


def backend_of(architecture: ModelSpec) -> Backend:
    return "transformers" if isinstance(architecture, TransformersSpec) else "native"


def require_native(architecture: ModelSpec, what: str, hint: str) -> None:
    if isinstance(architecture, TransformersSpec):
        raise UserError(f"{architecture.lacks(what)}; {hint}")
