"""The LoRA and quantization keys of the `training:` section, and what they do to each module of a model."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal, get_args

from trainkit.families.registry import find_modules, module_aliases
from trainkit.options import Diagnostic, OneOrMore, Positive, Rate, Section, option
from trainkit.specs.model import ModelSpec
from trainkit.specs.modules import (
    ALL_LINEAR,
    GENERATOR,
    Kind,
    modules_of,
    no_match_reason,
    short_names,
    untied,
    with_ties,
)
from trainkit.specs.quantization import Scheme, fitting_group

QuantType = Literal["", "bnb_8bit", "bnb_FP4", "bnb_NF4", "awq_gemm", "awq_gemv"]
QUANTIZING_KEYS = ("quantized", "quant_type", "double_quantize", "w_bit", "group_size")
"""The fields of an `AdapterSpec` that say how its base is quantized."""


class LoraRank(Section):
    """The size of one module's adapter."""

    rank: Positive = option(..., "The inner dimension of its two matrices.")
    alpha: float = option(..., "Its output is scaled by this over the rank, or over its square root.")


class AdapterSpec(Section):
    """The adapters over a frozen base, fully resolved, as a model folder stores them."""

    low_ranks: dict[str, LoraRank] = option({}, "The modules that have an adapter.")
    rank_stabilized: bool = option(False, "rsLoRA: scale by the square root of the rank.")
    use_dora: bool = option(False, "DoRA: each adapted layer also has a magnitude for each output.")
    dropout: Rate = option(0.0, "Dropout on the input of a linear layer's adapter.")
    trained: list[str] = option([], "The modules whose weights replace the base's.")
    rows: dict[str, list[int]] = option({}, "The tokens whose rows replace the base's, by embedding.")
    quantized: list[str] = option([], "The linear layers whose base weights are quantized.")
    quant_type: QuantType = option("", "Their quantization format.")
    double_quantize: bool = option(False, "Whether their scales are quantized too.")
    w_bit: Literal[4, 8] = option(4, "Bits per weight, for the `awq` types.")
    group_size: Positive = option(128, "The most weights that share a scale, for the `awq` types.")

    def scheme(self, inputs: int) -> Scheme:
        """The scheme of a layer with that many input features, under an `awq` type."""
        return Scheme(kind="groups", bits=self.w_bit, group_size=fitting_group(self.group_size, inputs))

    def scale(self, module: str) -> float:
        size = self.low_ranks[module]
        return size.alpha / size.rank ** (0.5 if self.rank_stabilized else 1)

    def lora_keys(self, architecture: ModelSpec) -> dict[str, Any]:
        """The recipe's keys that give these adapters. There are none for several sizes."""
        sizes = {(each.rank, each.alpha) for each in self.low_ranks.values()}
        if len(sizes) != 1 or (size := sizes.pop())[1] % 1:
            return {}
        linear = [each for each in self.low_ranks if not each.endswith(".embeddings")]
        return {
            "lora_layers": _names_of(linear, architecture, "linear"),
            "lora_embedding": len(linear) < len(self.low_ranks),
            "lora_rank": size[0],
            "lora_alpha": int(size[1]),
            "lora_rank_stabilized": self.rank_stabilized,
            "use_dora": self.use_dora,
            "modules_to_save": _names_of(self.trained, architecture, None),
        }

    def quantizing_keys(self, architecture: ModelSpec) -> dict[str, Any]:
        """The recipe's keys that quantize the base in this way."""
        keys = self.model_dump(include=set(QUANTIZING_KEYS[1:]), exclude_defaults=True)
        return (
            keys | {"quant_layers": _names_of(self.quantized, architecture, "linear")}
            if self.quantized
            else {}
        )

    def folded(self, architecture: ModelSpec) -> ModelSpec:
        """The model's spec once the adapters are merged. An adapter on a tied weight unties it."""
        for module in self.low_ranks:
            architecture = untied(architecture, module)
        return architecture


def _names_of(modules: list[str], architecture: ModelSpec, kind: Kind | None) -> list[str]:
    """The shortest way to name just those modules."""
    spellings = [ALL_LINEAR], list(short_names(modules))
    fitting = (
        each for each in spellings if modules and {*find_modules(each, architecture, kind)} == {*modules}
    )
    return next(fitting, modules)


class LoRaConfig(Section):
    """Low-rank adapters."""

    lora_layers: OneOrMore[str] = option(
        [], "The linear layers that get an adapter, by trainkit's names or Hugging Face's, or `all-linear`."
    )
    lora_embedding: bool = option(False, "Give the embeddings an adapter.")
    lora_rank: Positive = option(2, "The rank of each adapter.")
    lora_alpha: Positive = option(1, "An adapter's output is scaled by this over its rank.")
    lora_dropout: Rate = option(0.0, "Dropout on the input of a linear layer's adapter.")
    lora_plus_ratio: float = option(1.0, "LoRA+: the learning rate of B over that of A.", gt=0)
    lora_rank_stabilized: bool = option(False, "rsLoRA: divide `lora_alpha` by the rank's square root.")
    use_dora: bool = option(
        False, "DoRA: train the norm of each output's weights apart from their direction."
    )
    modules_to_save: OneOrMore[str] = option([], "Modules that are trained in full beside the adapters.")

    @property
    def has_lora(self) -> bool:
        return bool(self.lora_layers or self.lora_embedding)

    def warnings(self) -> Iterator[Diagnostic]:
        yield from super().warnings()
        if not self.lora_layers:
            yield from self.unused("without lora_layers", "lora_dropout")
        if not self.has_lora:
            names = ("lora_rank", "lora_alpha", "lora_plus_ratio", "lora_rank_stabilized", "use_dora")
            yield from self.unused("without lora_layers", *names, "modules_to_save")


class QuantizeConfig(Section):
    """Frozen quantized layers, as in QLoRA."""

    quant_layers: OneOrMore[str] = option([], "The linear layers to quantize, named as in `lora_layers`.")
    quant_type: QuantType = option("", "The format of the quantized layers.")
    double_quantize: bool = option(False, "Also quantize a 4-bit type's scales: 0.37 bits less per weight.")
    w_bit: Positive = option(4, "Bits per weight, 4 or 8, for the `awq` types.")
    group_size: Positive = option(128, "Weights that share a scale, for the `awq` types.")

    def conflicts(self) -> Iterator[Diagnostic]:
        yield from super().conflicts()
        if self.quant_layers and not self.quant_type:
            yield Diagnostic(
                "quant_type", f"is needed by quant_layers; choose from {', '.join(get_args(QuantType)[1:])}"
            )
        if self.quant_layers and self.quant_type.startswith("awq") and self.w_bit not in (4, 8):
            yield Diagnostic("w_bit", f"must be 4 or 8, not {self.w_bit}")

    def warnings(self) -> Iterator[Diagnostic]:
        yield from super().warnings()
        if not self.quant_layers:
            yield from self.unused(
                "without quant_layers", "quant_type", "double_quantize", "w_bit", "group_size"
            )
            return
        reason = f"with quant_type: {self.quant_type}"
        if self.quant_type.startswith("bnb"):
            yield from self.unused(reason, "w_bit", "group_size")
        if not self.quant_type.endswith("4"):
            yield from self.unused(reason, "double_quantize")


class AdapterConfig(LoRaConfig, QuantizeConfig):
    """LoRA and quantization. With either, a run freezes the base and saves only what it trains."""

    @property
    def adapts(self) -> bool:
        return self.has_lora or bool(self.quant_layers)

    def adaptation(
        self, architecture: ModelSpec, added_ids: Sequence[int] = (), frozen: Collection[str] = ()
    ) -> AdapterSpec:
        """Resolve the keys to modules.

        A fully trained module is neither adapted nor quantized, and `frozen` ones are never trained.
        """
        modules = modules_of(architecture)
        named = find_modules(self.modules_to_save if self.has_lora else [], architecture)
        fully_trained = with_ties(architecture, named)
        quantized = [
            each
            for each in find_modules(self.quant_layers, architecture, "linear")
            if each not in fully_trained
        ]
        embeddings = [each for each in modules if each.endswith(".embeddings")]
        adapted = [
            *(embeddings if self.lora_embedding else []),
            *find_modules(self.lora_layers, architecture, "linear"),
        ]
        fixed = with_ties(architecture, frozen)
        trained = (fully_trained if self.has_lora else modules.keys() - quantized) - fixed
        size = LoraRank(rank=self.lora_rank, alpha=self.lora_alpha)
        return AdapterSpec(
            low_ranks={each: size for each in adapted if each not in trained and each not in frozen},
            rank_stabilized=self.has_lora and self.lora_rank_stabilized,
            use_dora=self.has_lora and self.use_dora,
            dropout=self.lora_dropout if self.lora_layers else 0.0,
            trained=[each for each in modules if each in trained],
            rows={
                each: sorted(added_ids)
                for each in [*embeddings, GENERATOR]
                if added_ids and each not in trained | fixed
            },
            **self._quantization_fields(quantized),
        )

    def _quantization_fields(self, modules: list[str]) -> dict[str, Any]:
        """The keys of an `AdapterSpec` whose base has those layers quantized."""
        quant_type = self.quant_type if modules else ""
        double = self.double_quantize and quant_type.endswith("4")
        groups = {"w_bit": self.w_bit, "group_size": self.group_size} if "awq" in quant_type else {}
        return {"quantized": modules, "quant_type": quant_type, "double_quantize": double, **groups}

    def layer_conflicts(self, architecture: ModelSpec) -> Iterator[Diagnostic]:
        kinds: dict[str, Kind | None] = {
            "lora_layers": "linear",
            "quant_layers": "linear",
            "modules_to_save": None,
        }
        for key, kind in kinds.items():
            for name in getattr(self, key):
                if not find_modules([name], architecture, kind):
                    yield Diagnostic(
                        key, no_match_reason(name, architecture, kind, module_aliases(architecture))
                    )
        if architecture.share_decoder_embeddings and GENERATOR in find_modules(
            self.quant_layers, architecture
        ):
            yield Diagnostic(
                "quant_layers", "names the LM head, which is tied to the embeddings; leave it out"
            )
