"""The conflicts and the idle keys that span a recipe's sections."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from trainkit.config.data import is_validation
from trainkit.config.entropy import EntropyLayers
from trainkit.config.section import Diagnostic, under
from trainkit.config.special_tokens import SpecialTokens
from trainkit.config.transform_checks import option_conflicts, transform_warnings
from trainkit.config.transforms import tokenizers_among, transform_conflicts
from trainkit.config.weights import weight_conflicts, weight_warnings

if TYPE_CHECKING:
    from trainkit.config.recipe import Recipe


def recipe_conflicts(recipe: "Recipe") -> Iterator[Diagnostic]:
    yield from transform_conflicts(recipe.transforms)
    yield from option_conflicts(recipe)
    if not recipe.training_corpora:
        yield Diagnostic(
            "data", "needs a training corpus, such as `corpus_1: {path_src: ..., path_tgt: ...}`"
        )
    if recipe.training.early_stopping and not recipe.validates:
        message = "needs a corpus named `valid`, or one with valid_fraction"
        yield Diagnostic("training.early_stopping", message, ("data",))
    for side in recipe.sides:
        if getattr(recipe, f"{side}_vocab_size") <= len(recipe.special_tokens()):
            yield Diagnostic(f"{side}_vocab_size", "leaves no room beside the special tokens")
    if not recipe.awaits_model:
        yield from _model_conflicts(recipe)


def _model_conflicts(recipe: "Recipe") -> Iterator[Diagnostic]:
    yield from _corpus_conflicts(recipe)
    yield from _hf_conflicts(recipe)
    yield from recipe.fit.conflicts()
    yield from EntropyLayers(recipe.training, recipe.model.resolved()).conflicts()
    yield from weight_conflicts(recipe.model, recipe.training, recipe.tokenizer)
    for diagnostic in recipe.training.layer_conflicts(recipe.model.resolved()):
        yield Diagnostic(f"training.{diagnostic.key}", diagnostic.message, ("model",))
    architecture = ("model.architecture",)
    if recipe.decoder_start_token == "" and recipe.model.has_encoder:
        yield Diagnostic(
            "decoder_start_token", "is empty, but a translation must start somewhere", architecture
        )
    is_shared = recipe.share_vocab or recipe.tokenizer == "huggingface_tokenize"
    if recipe.model.share_embeddings and recipe.model.has_encoder and not is_shared:
        yield Diagnostic("model.share_embeddings", "needs share_vocab: true", ("share_vocab", *architecture))
    if recipe.metrics and not recipe.model.has_encoder:
        key = "valid_metrics" if recipe.valid_metrics else "training.early_stopping_criteria"
        yield Diagnostic(key, "BLEU, chrF and TER need a translation model", architecture)
    # A packed window holds pieces of documents, which no score is about.
    scored = [each for each in recipe.training_corpora.values() if each.has_scores]
    if recipe.model.add_estimator and all("text" in each.fields for each in scored):
        hint = "give a training corpus of lines or pairs a path_sco, or a `score` among its fields"
        yield Diagnostic("model.add_estimator", f"has no scores to learn from; {hint}", ("data",))
    positions = recipe.model.resolved().n_positions
    if positions and recipe.context_length > positions:
        yield Diagnostic("training.context_length", f"is more than the model's n_positions ({positions})")


def _hf_conflicts(recipe: "Recipe") -> Iterator[Diagnostic]:
    basis, options = ("transforms", "data"), recipe.transforms_configs.huggingface_tokenize
    if recipe.tokenizer != "huggingface_tokenize":
        message = "needs a Hugging Face tokenizer: train_from a published model, or huggingface_tokenize"
        yield from (
            Diagnostic(key, message, basis)
            for key in ("added_tokens", "chat_template", "chat_template_kwargs")
            if getattr(recipe, key)
        )
        return
    if not recipe.training.train_from and not (options and (options.path or options.huggingface_model)):
        yield Diagnostic("transforms_configs.huggingface_tokenize", "needs path or huggingface_model", basis)
    for name, corpus in recipe.data.items():
        if not tokenizers_among(recipe.transforms_of(corpus)):
            yield Diagnostic(("data", name, "transforms"), "must list huggingface_tokenize, as the others do")


def _corpus_conflicts(recipe: "Recipe") -> Iterator[Diagnostic]:
    architecture = ("model.architecture",)
    for name, corpus in recipe.data.items():
        if recipe.model.has_encoder and corpus.path_txt:
            message = "running text needs model.architecture: transformer_lm"
            yield Diagnostic(("data", name, "path_txt"), message, architecture)
        elif recipe.model.has_encoder and corpus.path_src and not corpus.path_tgt:
            message = "is missing; or set model.architecture: transformer_lm to train on path_src alone"
            yield Diagnostic(("data", name, "path_tgt"), message, architecture)
        if is_validation(name) and corpus.valid_fraction:
            yield Diagnostic(("data", name, "valid_fraction"), "belongs on a training corpus")
    training = recipe.training
    if recipe.packs_text and training.batch_type == "tokens" and training.batch_size < recipe.context_length:
        message = f"holds no window of {recipe.context_length} tokens; raise it, or lower context_length"
        yield Diagnostic("training.batch_size", message, ("training.context_length",))


def recipe_warnings(recipe: "Recipe") -> Iterator[Diagnostic]:
    if not recipe.tensorboard:
        yield from recipe.idle("without tensorboard", "tensorboard_log_dir")
    yield from transform_warnings(recipe)
    yield from _data_warnings(recipe)
    yield from _inheritance_warnings(recipe)
    yield from _score_warnings(recipe)
    if not recipe.awaits_model:
        yield from weight_warnings(recipe.model, recipe.training)
        yield from EntropyLayers(recipe.training, recipe.model.resolved()).warnings()
    if not recipe.n_sample:
        yield from recipe.idle("without n_sample", "save_data")
    if recipe.share_vocab or not recipe.model.has_encoder:
        names = ("tgt_vocab", "tgt_vocab_size", "tgt_words_min_frequency")
        differing = [name for name in names if getattr(recipe, name) != getattr(recipe, f"src{name[3:]}")]
        yield from recipe.idle("with one vocabulary; the src_ key decides", *differing)
    if not recipe.validates:
        yield from recipe.idle("without a validation set", "valid_metrics")
        names = ("valid_steps", "valid_batch_size", "early_stopping_criteria")
        yield from under("training", recipe.training.idle("without a validation set", *names))


def _score_warnings(recipe: "Recipe") -> Iterator[Diagnostic]:
    training = recipe.training
    if not any(corpus.has_scores for corpus in recipe.training_corpora.values()):
        yield from under("training", training.idle("without scores in a training corpus", "score_threshold"))
    if not recipe.model.add_estimator:
        keys = ("estim_loss_lambda", "estim_loss_lambda_steps")
        yield from under("training", training.idle("without model.add_estimator", *keys))
    if not (recipe.validates and recipe.model.has_encoder):
        yield from recipe.idle("without a validation set to translate", "scoring_debug")


def _inheritance_warnings(recipe: "Recipe") -> Iterator[Diagnostic]:
    training = recipe.training
    if not recipe.builds_tokenizer:
        names = [name for name in type(recipe).model_fields if "_vocab" in name or "_frequency" in name]
        names = [*SpecialTokens.model_fields, *(name for name in names if name != "share_vocab")]
        yield from recipe.idle("here: the vocabulary comes with the tokenizer", *names, "vocab_size_multiple")
    if training.train_from:
        yield from under("training", training.idle("with train_from", "param_init", "param_init_method"))
    if training.zero_out_prompt_loss and not recipe.reads_prompts:
        yield Diagnostic(
            "training.zero_out_prompt_loss", "has no effect: no corpus gives a language model prompts"
        )


def _data_warnings(recipe: "Recipe") -> Iterator[Diagnostic]:
    for name, corpus in recipe.data.items():
        if corpus.weight != 1 and is_validation(name):
            yield Diagnostic(("data", name, "weight"), "has no effect on a validation set")
        elif corpus.weight != 1 and recipe.training.passes:
            yield Diagnostic(("data", name, "weight"), "only orders the data: an epoch reads each line once")
