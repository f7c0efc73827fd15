"""The checks that span `model:` and `training:`: frozen weights, word vectors and attention entropy."""

from collections.abc import Iterator
from dataclasses import dataclass

from trainkit.config.sections.model import ModelConfig
from trainkit.config.sections.training import TrainingConfig
from trainkit.families.registry import find_modules
from trainkit.options import Diagnostic
from trainkit.specs.experts import expert_layers
from trainkit.specs.model import ModelSpec
from trainkit.specs.modules import GENERATOR, modules_of, with_ties

_ENTROPY_TYPES = ("self", "context", "std")

_TYPES_KEY, _LAYERS_KEY = "training.attention_entropy_types", "training.attention_entropy_layers"
_SOURCE_EMBEDDING, _TARGET_EMBEDDING = "encoder.embeddings", "decoder.embeddings"


@dataclass(frozen=True)
class EntropyLayers:
    """The decoder's attention layers whose entropy is reported."""

    training: TrainingConfig
    architecture: ModelSpec

    @property
    def sites(self) -> list[tuple[str, int]]:
        """(`self` or `context`, layer) for each entropy that is combined. `std` repeats one of them."""
        kinds = ["self", "context"] if self.architecture.encoder else ["self"]
        every_layer = range(self.architecture.decoder.layers)
        by_type = {kind: [(kind, layer) for layer in every_layer] for kind in kinds}
        by_type["std"] = by_type[kinds[-1]][-1:]
        types, layers = self.training.attention_entropy_types, self.training.attention_entropy_layers
        return [
            (kind, layer)
            for name, members in by_type.items()
            for kind, layer in members
            if (types is None or name in types) and (layers is None or layer in layers)
        ]

    def conflicts(self) -> Iterator[Diagnostic]:
        if not self.training.log_attention_entropy:
            return
        types, layers = self.training.attention_entropy_types, self.training.attention_entropy_layers
        last = self.architecture.decoder.layers - 1
        unknown = [name for name in types or () if name not in _ENTROPY_TYPES]
        beyond = [layer for layer in layers or () if layer > last]
        if unknown:
            yield Diagnostic(
                _TYPES_KEY,
                f"`{unknown[0]}` is not a type of attention; choose from {', '.join(_ENTROPY_TYPES)}",
            )
        if beyond:
            message = f"the decoder has no layer {beyond[0]}; its layers are numbered from 0 to {last}"
            yield Diagnostic(_LAYERS_KEY, message, ("model",))
        if not (unknown or beyond or self.sites):
            key, reason = self._why_nothing_is_left()
            hint = "leave the key out, or set log_attention_entropy: false"
            yield Diagnostic(
                key, f"leaves nothing to measure: {reason}; {hint}", ("model", _TYPES_KEY, _LAYERS_KEY)
            )

    def _why_nothing_is_left(self) -> tuple[str, str]:
        types, layers = self.training.attention_entropy_types, self.training.attention_entropy_layers
        if [] in (types, layers):
            return _TYPES_KEY if types == [] else _LAYERS_KEY, "the list is empty"
        if "std" in (types or ()):
            return _LAYERS_KEY, f"`std` measures the last layer, {self.architecture.decoder.layers - 1}"
        return _TYPES_KEY, "a language model has no `context` attention"

    def warnings(self) -> Iterator[Diagnostic]:
        types = self.training.attention_entropy_types or ()
        if not (self.training.log_attention_entropy and self.sites):
            return
        if "context" in types and not self.architecture.encoder:
            yield Diagnostic(_TYPES_KEY, "`context` has no effect in a language model")
        if "std" in types and self.architecture.decoder.layers - 1 not in {layer for _, layer in self.sites}:
            yield Diagnostic(
                _TYPES_KEY, "`std` has no effect: attention_entropy_layers leaves the last layer out"
            )


def frozen_modules(model: ModelConfig, training: TrainingConfig) -> set[str]:
    """The modules that the recipe freezes. A weight tied to one of them is frozen too."""
    return {module for members in _frozen_by_key(model, training).values() for module in members}


def _frozen_by_key(model: ModelConfig, training: TrainingConfig) -> dict[str, list[str]]:
    """The modules that each enabled freezing key names."""
    modules = modules_of(model.resolved())

    def stack(name: str) -> list[str]:
        return [path for path, kind in modules.items() if path.startswith(name) and kind != "embedding"]

    embeddings = model.embeddings
    keys = {
        "training.freeze_encoder": (training.freeze_encoder, stack("encoder")),
        "training.freeze_decoder": (training.freeze_decoder, [*stack("decoder"), GENERATOR]),
        "model.embeddings.freeze_word_vecs_enc": (embeddings.freeze_word_vecs_enc, [_SOURCE_EMBEDDING]),
        "model.embeddings.freeze_word_vecs_dec": (embeddings.freeze_word_vecs_dec, [_TARGET_EMBEDDING]),
    }
    return {key: [each for each in paths if each in modules] for key, (is_on, paths) in keys.items() if is_on}


def weight_conflicts(
    model: ModelConfig, training: TrainingConfig, tokenizer: str | None
) -> Iterator[Diagnostic]:
    yield from _freezing_conflicts(model, training)
    if model.add_estimator and training.adapts:
        message = (
            "cannot be combined with lora_layers or quant_layers; set it to false, or use freeze_decoder"
        )
        yield Diagnostic("model.add_estimator", message)
    if training.update_vocab and (training.adapts or tokenizer == "huggingface_tokenize"):
        message = (
            "works for trainkit's own vocabularies, without adapters; added_tokens extends a Hugging Face one"
        )
        yield Diagnostic("training.update_vocab", message)
    source, target = training.pre_word_vecs_enc, training.pre_word_vecs_dec
    if model.resolved().share_embeddings and source and target and source != target:
        message = "differs from pre_word_vecs_enc, but share_embeddings ties the two embeddings; keep one"
        yield Diagnostic("training.pre_word_vecs_dec", message, ("model",))


def _freezing_conflicts(model: ModelConfig, training: TrainingConfig) -> Iterator[Diagnostic]:
    architecture, frozen = model.resolved(), frozen_modules(model, training)
    if not frozen:
        return
    key = [key for key, members in _frozen_by_key(model, training).items() if members][-1]
    fixed = with_ties(architecture, frozen)
    if training.adapts:
        adaptation = training.adaptation(architecture, frozen=frozen)
        is_trainable = bool(adaptation.low_ranks or adaptation.trained)
    else:
        has_bias = (
            architecture.generator_bias and not architecture.fixed_generator_bias and GENERATOR not in frozen
        )
        is_trainable = bool(modules_of(architecture).keys() - fixed) or has_bias or model.add_estimator
    if not is_trainable:
        yield Diagnostic(key, "leaves no weight to train", ("model", "training"))
    named = find_modules(training.modules_to_save if training.has_lora else [], architecture)
    if both := [each for each in named if each in fixed]:
        yield Diagnostic("training.modules_to_save", f"names {both[0]}, which the recipe freezes", ("model",))


def weight_warnings(model: ModelConfig, training: TrainingConfig) -> Iterator[Diagnostic]:
    architecture, frozen = model.resolved(), frozen_modules(model, training)
    for key, members in _frozen_by_key(model, training).items():
        if not members:
            yield Diagnostic(key, "has no effect in a language model")
        elif tied := sorted(with_ties(architecture, members) - frozen):
            yield Diagnostic(key, f"also freezes the weight of {' and '.join(tied)}, which is tied to it")
    if training.router_aux_loss_coef and not expert_layers(architecture):
        yield Diagnostic("training.router_aux_loss_coef", "has no effect in a model without experts")
    for key in ("pre_word_vecs_enc", "pre_word_vecs_dec"):
        if getattr(training, key) and training.train_from:
            yield Diagnostic(f"training.{key}", "has no effect with train_from")
        elif getattr(training, key) and key.endswith("enc") and not model.has_encoder:
            yield Diagnostic(f"training.{key}", "has no effect in a language model; use pre_word_vecs_dec")
