"""GPT-2. Its matrices are stored transposed, and one of them makes queries, keys and values."""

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

_LINEAR = {
    "attn.c_attn": [f"self_attn.{name}" for name in PROJECTIONS.values()],
    "attn.c_proj": ["self_attn.final_linear"],
    "mlp.c_fc": ["mlp.gate_up_proj"],
    "mlp.c_proj": ["mlp.down_proj"],
}
_OUTER = {"wte": "embeddings", "wpe": "position_embeddings", "ln_f": "final_norm"}
_NORMS = {"ln_1": "self_attn_norm", "ln_2": "mlp_norm"}


class _Gpt2(Family):
    def read(self, settings: ConfigReader) -> HFModelConfig:
        settings.require("scale_attn_weights", True, "unscaled attention")
        settings.require("scale_attn_by_inverse_layer_idx", False, "attention scaled by its layer's number")
        architecture = ModelSpec(
            decoder=_read_stack(settings),
            position_encoding_type="Learned",
            n_positions=settings.whole("n_positions"),
            share_decoder_embeddings=settings.flag("tie_word_embeddings"),
            generator_bias=False,
        )
        dropout, on_embeddings = settings.rate("resid_pdrop"), settings.rate("embd_pdrop")
        notice = f"embd_pdrop ({on_embeddings}) is not carried over: one dropout rate serves all places"
        notices = (notice,) if on_embeddings != dropout else ()
        rows = settings.whole("vocab_size")
        return HFModelConfig(architecture, rows, dropout, settings.rate("attn_pdrop"), notices)

    def write(self, architecture: ModelSpec, config: dict[str, Any]) -> None:
        stack = architecture.decoder
        config.update(
            n_layer=stack.layers,
            n_embd=stack.hidden_size,
            n_head=stack.heads,
            n_inner=stack.transformer_ff,
            layer_norm_epsilon=stack.norm_eps,
            n_positions=architecture.n_positions or self.defaults["n_positions"],
        )
        write_activation(config, "activation_function", PLAIN_ACTIVATIONS, stack.mlp_activation_fn)

    def linear_weight_maps(self, architecture: ModelSpec) -> Iterator[WeightMap]:
        for layer in range(architecture.decoder.layers):
            for theirs, ours in _LINEAR.items():
                native = tuple(f"decoder.layers.{layer}.{name}" for name in ours)
                yield WeightMap(f"transformer.h.{layer}.{theirs}", native, transposed=True)
        yield WeightMap("lm_head", ("generator",))

    def other_weight_maps(self, architecture: ModelSpec) -> Iterator[WeightMap]:
        yield from weight_maps_under("transformer", "decoder", _OUTER)
        for layer in range(architecture.decoder.layers):
            yield from weight_maps_under(f"transformer.h.{layer}", f"decoder.layers.{layer}", _NORMS)


def _read_stack(settings: ConfigReader) -> StackConfig:
    width = settings.whole("n_embd")
    return StackConfig(
        layers=settings.whole("n_layer"),
        hidden_size=width,
        heads=settings.divisor("n_head", of="n_embd"),
        transformer_ff=settings.whole("n_inner", unset=4 * width),
        norm_eps=settings.positive("layer_norm_epsilon"),
        mlp_activation_fn=settings.choice("activation_function", PLAIN_ACTIVATIONS),
        add_qkvbias=True,
        add_final_linear_bias=True,
        add_ffnbias=True,
    )


GPT2 = _Gpt2(
    "gpt2",
    "GPT2LMHeadModel",
    defaults={
        "vocab_size": 50257,
        "n_positions": 1024,
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "activation_function": "gelu_new",
        "resid_pdrop": 0.1,
        "embd_pdrop": 0.1,
        "attn_pdrop": 0.1,
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": True,
        "eos_token_id": 50256,
    },
    aliases={
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    },
)
