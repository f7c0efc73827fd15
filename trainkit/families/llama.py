"""Llama and the families that share its layout: Mistral, Qwen2 and Qwen3."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

from trainkit.families.base import (
    GATED_ACTIVATIONS,
    PROJECTIONS,
    ConfigReader,
    Family,
    HFModelConfig,
    WeightMap,
    weight_maps_under,
    write_activation,
)
from trainkit.families.rope import read_rope, write_rope
from trainkit.specs.model import ModelSpec, StackConfig

_ATTENTION = {**PROJECTIONS, "o_proj": "final_linear"}
_FEED_FORWARD = {"gate_proj": "gate_up_proj", "up_proj": "up_proj", "down_proj": "down_proj"}
_NORMS = {"input_layernorm": "self_attn_norm", "post_attention_layernorm": "mlp_norm"}
_HEAD_NORMS = {"self_attn.q_norm": "self_attn.query_norm", "self_attn.k_norm": "self_attn.key_norm"}


class LlamaLike(Family):
    def read(self, settings: ConfigReader) -> HFModelConfig:
        stack = StackConfig(
            layers=settings.whole("num_hidden_layers"),
            hidden_size=settings.whole("hidden_size"),
            transformer_ff=settings.whole("intermediate_size"),
            layer_norm="rms",
            norm_eps=settings.positive("rms_norm_eps"),
            mlp_activation_fn=settings.choice("hidden_act", GATED_ACTIVATIONS),
            rope_config=read_rope(settings),
            **_read_heads(settings),
            **self.read_own(settings),
        )
        architecture = ModelSpec(
            decoder=stack,
            position_encoding_type="Rotary",
            n_positions=settings.whole("max_position_embeddings"),
            share_decoder_embeddings=settings.flag("tie_word_embeddings"),
            generator_bias=False,
        )
        return HFModelConfig(
            architecture, settings.whole("vocab_size"), 0.0, settings.rate("attention_dropout")
        )

    def write(self, architecture: ModelSpec, config: dict[str, Any]) -> None:
        stack = architecture.decoder
        config.update(
            num_hidden_layers=stack.layers,
            hidden_size=stack.hidden_size,
            intermediate_size=stack.transformer_ff,
            num_attention_heads=stack.heads,
            num_key_value_heads=stack.key_heads,
            head_dim=stack.head_width,
            rms_norm_eps=stack.norm_eps,
            max_position_embeddings=architecture.n_positions or self.defaults["max_position_embeddings"],
        )
        # All layers are alike, which the keys that every version of transformers reads can say.
        config.pop("layer_types", None)
        write_activation(config, "hidden_act", GATED_ACTIVATIONS, stack.mlp_activation_fn)
        write_rope(stack.rope_config, config)
        self.write_own(stack, config)

    @abstractmethod
    def read_own(self, settings: ConfigReader) -> dict[str, Any]:
        """The keys of the stack in which these families differ."""

    @abstractmethod
    def write_own(self, stack: StackConfig, config: dict[str, Any]) -> None: ...

    def linear_weight_maps(self, architecture: ModelSpec) -> Iterator[WeightMap]:
        for theirs, ours in _layers(architecture):
            yield from weight_maps_under(f"{theirs}.self_attn", f"{ours}.self_attn", _ATTENTION)
            yield from weight_maps_under(f"{theirs}.mlp", f"{ours}.mlp", _FEED_FORWARD)
        yield WeightMap("lm_head", ("generator",))

    def other_weight_maps(self, architecture: ModelSpec) -> Iterator[WeightMap]:
        yield from weight_maps_under("model", "decoder", {"embed_tokens": "embeddings", "norm": "final_norm"})
        norms = _NORMS | _HEAD_NORMS if architecture.decoder.query_norm else _NORMS
        for theirs, ours in _layers(architecture):
            yield from weight_maps_under(theirs, ours, norms)


class _Llama(LlamaLike):
    def read_own(self, settings: ConfigReader) -> dict[str, Any]:
        settings.divisor("num_attention_heads", of="hidden_size")
        if 0 < _window(settings, slides=True) < settings.whole("max_position_embeddings"):
            # transformers heeds it in its cache, but not in a whole pass.
            settings.refuse("sliding_window", "has no clear meaning in a Llama model; remove it")
        return {**_attention_biases(settings), "add_ffnbias": settings.flag("mlp_bias")}

    def write_own(self, stack: StackConfig, config: dict[str, Any]) -> None:
        config.pop("sliding_window", None)
        config.update(attention_bias=stack.add_qkvbias, mlp_bias=stack.add_ffnbias)


class _Mistral(LlamaLike):
    def read_own(self, settings: ConfigReader) -> dict[str, Any]:
        return {"sliding_window": _window(settings, slides=True)}

    def write_own(self, stack: StackConfig, config: dict[str, Any]) -> None:
        config["sliding_window"] = stack.sliding_window or None


class _Qwen2(LlamaLike):
    def read_own(self, settings: ConfigReader) -> dict[str, Any]:
        return {"add_qkvbias": True, "sliding_window": _qwen_window(settings)}

    def write_own(self, stack: StackConfig, config: dict[str, Any]) -> None:
        config["use_sliding_window"] = bool(stack.sliding_window)
        if stack.sliding_window:
            config.update(sliding_window=stack.sliding_window, max_window_layers=0)


class _Qwen3(_Qwen2):
    def read_own(self, settings: ConfigReader) -> dict[str, Any]:
        return (
            super().read_own(settings) | _attention_biases(settings) | {"query_norm": True, "key_norm": True}
        )

    def write_own(self, stack: StackConfig, config: dict[str, Any]) -> None:
        super().write_own(stack, config)
        config["attention_bias"] = stack.add_qkvbias


def _layers(architecture: ModelSpec) -> list[tuple[str, str]]:
    return [(f"model.layers.{n}", f"decoder.layers.{n}") for n in range(architecture.decoder.layers)]


def _read_heads(settings: ConfigReader) -> dict[str, Any]:
    """Sizes that follow from the others stay unset, as a recipe would leave them."""
    hidden, heads = settings.whole("hidden_size"), settings.whole("num_attention_heads")
    key_heads = heads
    if settings.get("num_key_value_heads") is not None:
        key_heads = settings.divisor("num_key_value_heads", of="num_attention_heads")
    width = settings.whole("head_dim", unset=hidden // heads)
    if (width % 2 or not width) and not settings.problems.keys() & {"hidden_size", "num_attention_heads"}:
        settings.refuse("head_dim", f"gives heads of {width} channels, which cannot be rotated in pairs")
    return {
        "heads": heads,
        "heads_kv": None if key_heads == heads else key_heads,
        "head_dim": None if width * heads in (0, hidden) else width,
    }


def _attention_biases(settings: ConfigReader) -> dict[str, Any]:
    return dict.fromkeys(("add_qkvbias", "add_final_linear_bias"), settings.flag("attention_bias"))


def _window(settings: ConfigReader, *, slides: bool) -> int:
    """The window of all layers. `slides` is what holds if `layer_types` does not say."""
    kinds = settings.get("layer_types")
    if kinds is not None:
        layers = settings.whole("num_hidden_layers")
        slides = kinds == ["sliding_attention"] * layers
        if not slides and kinds != ["full_attention"] * layers:
            message = f"must be full_attention in all {layers} layers, or sliding_attention in all"
            settings.refuse("layer_types", f"{message}; trainkit does not implement a mix")
    return settings.whole("sliding_window", unset=0 if kinds is None else None) if slides else 0


def _qwen_window(settings: ConfigReader) -> int:
    enabled = settings.flag("use_sliding_window") and settings.get("sliding_window") is not None
    first, layers = settings.whole("max_window_layers", least=0), settings.whole("num_hidden_layers")
    if enabled and settings.get("layer_types") is None and 0 < first < layers:
        settings.refuse("max_window_layers", "gives some layers a window; trainkit does not implement a mix")
    window = _window(settings, slides=enabled and first == 0)
    if window and not enabled:
        settings.refuse("use_sliding_window", "disagrees with layer_types; change one of them")
    return window


_COMMON = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
}
_LLAMA = _COMMON | {
    "vocab_size": 32000,
    "intermediate_size": 11008,
    "max_position_embeddings": 2048,
    "eos_token_id": 2,
}
_MISTRAL = _LLAMA | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}
_QWEN = _COMMON | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}

LLAMA = _Llama("llama", "LlamaForCausalLM", _LLAMA)
MISTRAL = _Mistral("mistral", "MistralForCausalLM", _MISTRAL)
QWEN2 = _Qwen2("qwen2", "Qwen2ForCausalLM", _QWEN)
QWEN3 = _Qwen3("qwen3", "Qwen3ForCausalLM", _QWEN | {"head_dim": 128})
