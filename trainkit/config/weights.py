"""What a recipe freezes, and the checks on its weights that span `model:` and `training:`."""

from collections.abc import Iterator

from trainkit.config import layers
from trainkit.config.model import ModelConfig
from trainkit.config.section import Diagnostic
from trainkit.config.training import TrainingConfig

_SOURCE_TABLE, _TARGET_TABLE = "encoder.embeddings", "decoder.embeddings"


def frozen_modules(model: ModelConfig, training: TrainingConfig) -> set[str]:
    """A weight that one of them shares with another module is frozen there too."""
    return {module for own in _frozen_by_key(model, training).values() for module in own}


def _frozen_by_key(model: ModelConfig, training: TrainingConfig) -> dict[str, list[str]]:
    """For the keys that are on."""
    modules = layers.modules_of(model.resolved())

    def stack(name: str) -> list[str]:
        return [path for path, kind in modules.items() if path.startswith(name) and kind != "table"]

    keys = {
        "training.freeze_encoder": (training.freeze_encoder, stack("encoder")),
        "training.freeze_decoder": (training.freeze_decoder, [*stack("decoder"), layers.GENERATOR]),
        "model.embeddings.freeze_word_vecs_enc": (model.embeddings.freeze_word_vecs_enc, [_SOURCE_TABLE]),
        "model.embeddings.freeze_word_vecs_dec": (model.embeddings.freeze_word_vecs_dec, [_TARGET_TABLE]),
    }
    return {key: [each for each in own if each in modules] for key, (is_on, own) in keys.items() if is_on}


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
            "works for trainkit's own vocabularies, without adapters; added_tokens extends a published one"
        )
        yield Diagnostic("training.update_vocab", message)
    source, target = training.pre_word_vecs_enc, training.pre_word_vecs_dec
    if model.resolved().share_embeddings and source and target and source != target:
        message = "differs from pre_word_vecs_enc, but share_embeddings makes them one table; keep one"
        yield Diagnostic("training.pre_word_vecs_dec", message, ("model",))


def _freezing_conflicts(model: ModelConfig, training: TrainingConfig) -> Iterator[Diagnostic]:
    architecture, frozen = model.resolved(), frozen_modules(model, training)
    if not frozen:
        return
    key = [key for key, own in _frozen_by_key(model, training).items() if own][-1]
    fixed = layers.with_ties(architecture, frozen)
    if training.adapts:
        adaptation = training.adaptation(architecture, frozen=frozen)
        moving = bool(adaptation.low_ranks or adaptation.trained)
    else:
        has_bias = architecture.generator_bias and layers.GENERATOR not in frozen
        moving = bool(layers.modules_of(architecture).keys() - fixed) or has_bias or model.add_estimator
    if not moving:
        yield Diagnostic(key, "leaves no weight to train", ("model", "training"))
    named = layers.match_modules(training.modules_to_save if training.has_lora else [], architecture)
    if both := [each for each in named if each in fixed]:
        yield Diagnostic("training.modules_to_save", f"names {both[0]}, which the recipe freezes", ("model",))


def weight_warnings(model: ModelConfig, training: TrainingConfig) -> Iterator[Diagnostic]:
    architecture, frozen = model.resolved(), frozen_modules(model, training)
    for key, own in _frozen_by_key(model, training).items():
        if not own:
            yield Diagnostic(key, "has no effect in a language model")
        elif tied := sorted(layers.with_ties(architecture, own) - frozen):
            yield Diagnostic(key, f"also freezes the weight of {' and '.join(tied)}, which is tied to it")
    for key in ("pre_word_vecs_enc", "pre_word_vecs_dec"):
        if getattr(training, key) and training.train_from:
            yield Diagnostic(f"training.{key}", "has no effect with train_from")
        elif getattr(training, key) and key.endswith("enc") and not model.has_encoder:
            yield Diagnostic(f"training.{key}", "has no effect in a language model; use pre_word_vecs_dec")
