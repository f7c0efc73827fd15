"""The LoRA and quantization keys of the `training:` section."""

from collections.abc import Iterator
from typing import Literal

from trainkit.config.section import Finding, OneOrMore, Positive, Rate, Section, not_built, option


class LoRaConfig(Section):
    """Low-rank adapters."""

    lora_layers: OneOrMore[str] = not_built([], "The linear layers that get an adapter.")
    lora_embedding: bool = not_built(False, "Give the embedding tables an adapter.")
    lora_rank: Positive = option(2, "The rank of each adapter.")
    lora_alpha: Positive = option(1, "An adapter's output is scaled by this over its rank.")
    lora_dropout: Rate = option(0.0, "Dropout on an adapter's input.")

    def notices(self) -> Iterator[Finding]:
        yield from super().notices()
        yield from self.idle("without lora_layers", "lora_rank", "lora_alpha", "lora_dropout")


class QuantizeConfig(Section):
    """Layers that are frozen in a quantized form."""

    quant_layers: OneOrMore[str] = not_built([], "The linear layers to quantize.")
    quant_type: Literal["", "bnb_8bit", "bnb_FP4", "bnb_NF4", "awq_gemm", "awq_gemv"] = option(
        "", "The form of the quantized layers."
    )
    w_bit: Positive = option(4, "Bits a weight, for the `awq` types.")
    group_size: Positive = option(128, "Weights that share a scale, for the `awq` types.")

    def notices(self) -> Iterator[Finding]:
        yield from super().notices()
        yield from self.idle("without quant_layers", "quant_type", "w_bit", "group_size")
