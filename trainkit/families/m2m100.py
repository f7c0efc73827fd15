"""M2M100, and NLLB, which is published as the same family."""

from collections.abc import Iterator
from typing import Any

from trainkit.families.base import (
    PLAIN_ACTIVATIONS,
    PROJECTIONS,
    ConfigReader,
    Family,
    HFModelConfig,
    WeightMap,
    weight_maps_under,
    write_activation,
)
from trainkit.specs.model import ModelSpec, StackConfig

_ATTENTION = {**PROJECTIONS, "out_proj": "final_linear"}
_ATTENTIONS = {
    "encoder": {"self_attn": "self_attn"},
    "decoder": {"self_attn": "self_attn", "encoder_attn": "context_attn"},
}
_FEED_FORWARD = {"fc1": "mlp.gate_up_proj", "fc2": "mlp.down_proj"}


class _M2M100(Family):
    def read(self, settings: ConfigReader) -> HFModelConfig:
        settings.require("scale_embedding", True, "unscaled embeddings")
        if settings.whole("d_model") % 2 and "d_model" not in settings.problems:
            settings.refuse("d_model", "must be even for sinusoidal positions")
        architecture = ModelSpec(
            encoder=_read_stack(settings, "encoder"),
            decoder=_read_stack(settings, "decoder"),
            position_encoding_type="SinusoidalConcat",
            n_positions=settings.whole("max_position_embeddings"),
            # This family counts positions from just after the id of its padding.
            position_shift=settings.whole("pad_token_id", least=0) + 1,
            share_embeddings=True,
            share_decoder_embeddings=settings.flag("tie_word_embeddings"),
            generator_bias=False,
        )
        rates = settings.rate("dropout"), settings.rate("attention_dropout")
        rows, notices = settings.whole("vocab_size"), tuple(_notices(settings))
        return HFModelConfig(architecture, rows, *rates, notices, settings.rate("activation_dropout"))

    def write(self, architecture: ModelSpec, config: dict[str, Any]) -> None:
        for name, stack in architecture.stacks.items():
            config[f"{name}_layers"] = stack.layers
            config[f"{name}_attention_heads"] = stack.heads
            config[f"{name}_ffn_dim"] = stack.transformer_ff
        decoder = architecture.decoder
        config.update(
            is_encoder_decoder=True,
            d_model=decoder.hidden_size,
            max_position_embeddings=architecture.n_positions or self.defaults["max_position_embeddings"],
            pad_token_id=max(architecture.position_shift - 1, 0),
        )
        write_activation(config, "activation_function", PLAIN_ACTIVATIONS, decoder.mlp_activation_fn)

    def linear_weight_maps(self, architecture: ModelSpec) -> Iterator[WeightMap]:
        for name, layer in _layers(architecture):
            for theirs, ours in _ATTENTIONS[name].items():
                yield from weight_maps_under(f"model.{layer}.{theirs}", f"{layer}.{ours}", _ATTENTION)
            yield from weight_maps_under(f"model.{layer}", layer, _FEED_FORWARD)
        yield WeightMap("lm_head", ("generator",))

    def other_weight_maps(self, architecture: ModelSpec) -> Iterator[WeightMap]:
        yield WeightMap("model.shared", ("encoder.embeddings",))
        for name in architecture.stacks:
            yield from weight_maps_under(
                f"model.{name}", name, {"embed_tokens": "embeddings", "layer_norm": "final_norm"}
            )
        for name, layer in _layers(architecture):
            norms = {f"{theirs}_layer_norm": f"{ours}_norm" for theirs, ours in _ATTENTIONS[name].items()}
            yield from weight_maps_under(f"model.{layer}", layer, norms | {"final_layer_norm": "mlp_norm"})


def _layers(architecture: ModelSpec) -> list[tuple[str, str]]:
    stacks = architecture.stacks.items()
    return [(name, f"{name}.layers.{layer}") for name, stack in stacks for layer in range(stack.layers)]


def _read_stack(settings: ConfigReader, name: str) -> StackConfig:
    return StackConfig(
        layers=settings.whole(f"{name}_layers"),
        hidden_size=settings.whole("d_model"),
        heads=settings.divisor(f"{name}_attention_heads", of="d_model"),
        transformer_ff=settings.whole(f"{name}_ffn_dim"),
        mlp_activation_fn=settings.choice("activation_function", PLAIN_ACTIVATIONS),
        add_qkvbias=True,
        add_final_linear_bias=True,
        add_ffnbias=True,
    )


def _notices(settings: ConfigReader) -> Iterator[str]:
    for key in ("encoder_layerdrop", "decoder_layerdrop"):
        if rate := settings.rate(key):
            yield f"{key} ({rate}) is not carried over: training skips no layers"


M2M100 = _M2M100(
    "m2m_100",
    "M2M100ForConditionalGeneration",
    defaults={
        "vocab_size": 128112,
        "max_position_embeddings": 1024,
        "d_model": 1024,
        "encoder_layers": 12,
        "encoder_ffn_dim": 4096,
        "encoder_attention_heads": 16,
        "encoder_layerdrop": 0.05,
        "decoder_layers": 12,
        "decoder_ffn_dim": 4096,
        "decoder_attention_heads": 16,
        "decoder_layerdrop": 0.05,
        "activation_function": "relu",
        "dropout": 0.1,
        "attention_dropout": 0.1,
        "is_encoder_decoder": True,
        "tie_word_embeddings": True,
        "pad_token_id": 1,
        "eos_token_id": 2,
        "decoder_start_token_id": 2,
    },
    aliases={
        "hidden_size": "d_model",
        "num_attention_heads": "encoder_attention_heads",
        "num_hidden_layers": "encoder_layers",
    },
)
