"""The checks across a recipe's sections. `recipe_conflicts` and `recipe_warnings` run them all."""

from collections.abc import Iterator

from trainkit.config.checks.backend import backend_conflicts, backend_warnings
from trainkit.config.checks.model import EntropyLayers, weight_conflicts, weight_warnings
from trainkit.config.checks.objective import objective_conflicts, objective_warnings
from trainkit.config.sections.data import CorpusConfig, is_validation
from trainkit.config.sections.metrics import comet_names
from trainkit.config.sections.root import COMET_KEYS, RecipeKeys
from trainkit.config.sections.tokenizers import MODEL_KEYS, OnmtTokenizeConfig, SpecialTokens, SubwordConfig
from trainkit.config.sections.transform_options import AMENDED
from trainkit.config.sections.transforms import (
    DOCIFY,
    FILTERS,
    PAIR_FILES,
    PROMPT_END,
    is_plugin,
    tokenizers_among,
    transform_conflicts,
)
from trainkit.options import Diagnostic, Section, under

_TRANSFORM_KEYS = ("transforms", "data")


def recipe_conflicts(recipe: RecipeKeys) -> Iterator[Diagnostic]:
    yield from transform_conflicts(recipe.transforms)
    yield from _second_tokenizer(recipe)
    yield from _missing_model(recipe)
    yield from _plugin_conflicts(recipe)
    yield from _missing_pair_files(recipe)
    if not recipe.training_corpora:
        yield Diagnostic(
            "data", "needs a training corpus, such as `corpus_1: {path_src: ..., path_tgt: ...}`"
        )
    if recipe.training.early_stopping and not recipe.validates:
        message = "needs a corpus named `valid`, or one with valid_fraction"
        yield Diagnostic("training.early_stopping", message, ("data",))
    if recipe.comet_model and len(names := comet_names(recipe.written_metrics)) > 1:
        message = f"is one model, but {' and '.join(names)} are two metrics; keep one, or leave this out"
        yield Diagnostic("comet_model", message, ("valid_metrics",))
    for side in recipe.sides:
        if getattr(recipe, f"{side}_vocab_size") <= len(recipe.special_tokens()):
            yield Diagnostic(f"{side}_vocab_size", "leaves no room beside the special tokens")
    if not recipe.awaits_model:
        yield from _model_conflicts(recipe)


def recipe_warnings(recipe: RecipeKeys) -> Iterator[Diagnostic]:
    if not recipe.tensorboard:
        yield from recipe.unused("without tensorboard", "tensorboard_log_dir")
    yield from objective_warnings(recipe)
    yield from _transform_warnings(recipe)
    yield from _data_warnings(recipe)
    yield from _inheritance_warnings(recipe)
    yield from _score_warnings(recipe)
    if recipe.training.backend == "transformers":
        yield from backend_warnings(recipe)
    elif not recipe.awaits_model:
        yield from weight_warnings(recipe.model, recipe.training)
        yield from EntropyLayers(recipe.training, recipe.model.resolved()).warnings()
    if not recipe.n_sample:
        yield from recipe.unused("without n_sample", "save_data")
    if recipe.share_vocab or not recipe.model.has_encoder:
        names = ("tgt_vocab", "tgt_vocab_size", "tgt_words_min_frequency")
        differing = [name for name in names if getattr(recipe, name) != getattr(recipe, f"src{name[3:]}")]
        yield from recipe.unused("with one vocabulary; the src_ key decides", *differing)
    if not recipe.validates:
        yield from recipe.unused("without a validation set", "valid_metrics")
        keys = ("valid_steps", "valid_batch_size", "early_stopping_criteria", "keep_best")
        yield from under("training", recipe.training.unused("without a validation set", *keys))


def _plugin_conflicts(recipe: RecipeKeys) -> Iterator[Diagnostic]:
    """A listed plugin without a section may still have required options."""
    configs = recipe.transforms_configs
    listed = dict.fromkeys(name for corpus in recipe.data.values() for name in recipe.transforms_of(corpus))
    for name in (each for each in listed if is_plugin(each) and each not in configs.plugins):
        yield from under("transforms_configs", configs.plugin_conflicts(name))


def _second_tokenizer(recipe: RecipeKeys) -> Iterator[Diagnostic]:
    """Prediction has no corpus, so all corpora must use the same tokenizer."""
    users: dict[str, str] = {}
    for name, corpus in recipe.data.items():
        # A list with two tokenizers is reported at that list.
        if len(listed := tokenizers_among(recipe.transforms_of(corpus))) == 1:
            users.setdefault(listed[0], name)
    if len(users) > 1:
        uses = ", but ".join(f"corpus {name} uses {tokenizer}" for tokenizer, name in users.items())
        culprit = [name for name in users.values() if recipe.data[name].transforms][-1]
        yield Diagnostic(("data", culprit, "transforms"), f"{uses}; a model has one tokenizer, so keep one")


def _missing_model(recipe: RecipeKeys) -> Iterator[Diagnostic]:
    if not recipe.builds_tokenizer or recipe.tokenizer not in ("bpe", "onmt_tokenize"):
        return
    options = recipe.subword_options
    if side := next(
        (each for each in recipe.sides if options.kind(each) != "none" and not options.model(each)), None
    ):
        maker = "`subword-nmt learn-bpe`" if options.kind(side) == "bpe" else "SentencePiece"
        key = f"transforms_configs.{recipe.tokenizer}.{side}_subword_model"
        yield Diagnostic(key, f"is missing; name the file that {maker} wrote", _TRANSFORM_KEYS)


def _missing_pair_files(recipe: RecipeKeys) -> Iterator[Diagnostic]:
    """`train_from`'s model may bring them."""
    for name in () if recipe.training.train_from else filter(recipe.uses, PAIR_FILES):
        if not getattr(recipe.transforms_configs.of(name), PAIR_FILES[name]):
            message = "is missing; name a file with a text, a tab and its translation on each line"
            yield Diagnostic(("transforms_configs", name, PAIR_FILES[name]), message, _TRANSFORM_KEYS)


def _augmentation_conflicts(recipe: RecipeKeys) -> Iterator[Diagnostic]:
    for name in () if recipe.model.has_encoder else filter(recipe.uses, (*PAIR_FILES, "bart")):
        message = (
            f"{name} changes the source of an encoder-decoder, and this is a language model; leave it out"
        )
        yield Diagnostic("transforms", message, ("data", "model.architecture"))
    if recipe.uses("inlinetags") and recipe.objective.needs.reading not in ("supervised", "replies"):
        message = f"inlinetags needs one target for each source, unlike {recipe.objective.type}; leave it out"
        yield Diagnostic("transforms", message, ("data", "objective"))


def _transform_warnings(recipe: RecipeKeys) -> Iterator[Diagnostic]:
    for name, options in recipe.transforms_configs:
        if options is not None:
            yield from under(("transforms_configs", name), _option_warnings(recipe, name, options))
    for name, corpus in recipe.data.items():
        yield from under(("data", name), _corpus_warnings(recipe, corpus))
    yield from _list_warnings(recipe)


def _option_warnings(recipe: RecipeKeys, name: str, options: object) -> Iterator[Diagnostic]:
    if not recipe.uses(name):
        if not isinstance(options, Section) or options != type(options)():
            yield Diagnostic((), "has no effect: no corpus lists this transform")
        return
    if not isinstance(options, Section):
        return
    if isinstance(options, SubwordConfig) and not recipe.builds_tokenizer:
        yield from options.unused("with train_from", *MODEL_KEYS, *getattr(options, "TRAINING_KEYS", ()))
    if name == "huggingface_tokenize" and recipe.training.train_from:
        yield from options.unused("with train_from", "path", "huggingface_model")
    if not recipe.model.has_encoder and name not in (*AMENDED, *PAIR_FILES):
        target_keys = [key for key in type(options).model_fields if key.startswith("tgt_")]
        unlike = [key for key in target_keys if getattr(options, key) != getattr(options, f"src{key[3:]}")]
        yield from options.unused("in a language model; the src_ key decides", *unlike)


def _corpus_warnings(recipe: RecipeKeys, corpus: CorpusConfig) -> Iterator[Diagnostic]:
    listed = recipe.transforms_of(corpus)
    for name in AMENDED:
        if name not in listed:
            yield from corpus.idle_without(name)
        elif not (recipe.model.has_encoder or corpus.has_answers) and name in ("prefix", "suffix"):
            yield from corpus.unused("on lines with no target", f"tgt_{name}")
    for name in (*FILTERS, PROMPT_END, DOCIFY):
        if corpus.path_txt and name in listed:
            yield Diagnostic("path_txt", f"running text is split, so {name} skips it")
    if recipe.tokenizer and recipe.tokenizer not in listed:
        message = f"leaves out {recipe.tokenizer}, so this corpus must already be split into pieces"
        yield Diagnostic("transforms", message)


def _list_warnings(recipe: RecipeKeys) -> Iterator[Diagnostic]:
    configs = recipe.transforms_configs
    for name in filter(recipe.uses, ("prefix", "suffix")):
        if all(configs.of(name, corpus) == AMENDED[name]() for corpus in recipe.data.values()):
            yield Diagnostic("transforms", f"{name} has no effect: no corpus has a src_{name} or tgt_{name}")
    if recipe.uses(PROMPT_END) and not recipe.marks_prompts:
        need = "a language model" if recipe.model.has_encoder else "training.zero_out_prompt_loss: true"
        yield Diagnostic("transforms", f"{PROMPT_END} has no effect without {need}")
    if recipe.builds_tokenizer and recipe.model.has_encoder and not recipe.share_vocab:
        for name in filter(recipe.uses, ("terminology", "fuzzymatch")):
            fault = f"{name} puts target words in the source, whose vocabulary may lack them"
            yield Diagnostic("transforms", f"{fault}; set share_vocab: true")
    if recipe.uses("bart") and configs.of("bart").is_idle:
        yield Diagnostic("transforms", "bart has no effect: all its ratios are 0; try mask_ratio: 0.3")
    if recipe.uses(DOCIFY) and recipe.objective.needs.reading not in ("supervised", "replies"):
        yield Diagnostic(
            "transforms", f"{DOCIFY} joins no examples under the objective {recipe.objective.type}"
        )
    options = recipe.subword_options
    is_onmt = isinstance(options, OnmtTokenizeConfig) and recipe.builds_tokenizer
    if is_onmt and options.kind("src") == configs.of("onmt_tokenize").src_onmttok_kwargs.mode == "none":
        hint = "set src_subword_type, or a mode in src_onmttok_kwargs"
        yield Diagnostic("transforms_configs.onmt_tokenize", f"makes each line one token; {hint}")


def _model_conflicts(recipe: RecipeKeys) -> Iterator[Diagnostic]:
    yield from _corpus_conflicts(recipe)
    yield from _augmentation_conflicts(recipe)
    yield from _hf_conflicts(recipe)
    yield from objective_conflicts(recipe)
    # A back end's layers are known only once its model is opened, so `InitFrom` checks their names.
    is_native = recipe.training.backend != "transformers"
    refused = [] if is_native else list(backend_conflicts(recipe))
    yield from refused or recipe.fit.conflicts()
    yield from EntropyLayers(recipe.training, recipe.model.resolved()).conflicts()
    yield from weight_conflicts(recipe.model, recipe.training, recipe.tokenizer)
    for diagnostic in recipe.training.layer_conflicts(recipe.model.resolved()) if is_native else ():
        yield Diagnostic(f"training.{diagnostic.key}", diagnostic.message, ("model",))
    architecture = ("model.architecture",)
    if recipe.decoder_start_token == "" and recipe.model.has_encoder:
        yield Diagnostic(
            "decoder_start_token", "is empty, but a translation must start somewhere", architecture
        )
    is_shared = recipe.share_vocab or recipe.tokenizer == "huggingface_tokenize"
    if recipe.model.share_embeddings and recipe.model.has_encoder and not is_shared:
        yield Diagnostic("model.share_embeddings", "needs share_vocab: true", ("share_vocab", *architecture))
    yield from _metric_conflicts(recipe)
    # A packed window holds pieces of documents, to which no score applies.
    scored = [each for each in recipe.training_corpora.values() if each.has_scores]
    if recipe.model.add_estimator and all("text" in each.fields for each in scored):
        hint = "give a training corpus of lines or pairs a path_sco, or a `score` among its fields"
        yield Diagnostic("model.add_estimator", f"has no scores to learn from; {hint}", ("data",))
    positions = recipe.model.resolved().n_positions
    if positions and recipe.context_length > positions:
        yield Diagnostic("training.context_length", f"is more than the model's n_positions ({positions})")


def _metric_conflicts(recipe: RecipeKeys) -> Iterator[Diagnostic]:
    """What a table holds is known only once it is read."""
    scored = [each for name, each in recipe.data.items() if is_validation(name) or each.valid_fraction]
    reads_lines = recipe.model.has_encoder or recipe.objective.needs.reading == "prompts"
    if recipe.metrics and scored and not (reads_lines or any(each.path or each.path_tgt for each in scored)):
        key = "valid_metrics" if recipe.valid_metrics else "training.early_stopping_criteria"
        message = "needs a translation model, or prompts to validate on: a table, or path_src with path_tgt"
        yield Diagnostic(key, message, ("model.architecture", "data"))


def _hf_conflicts(recipe: RecipeKeys) -> Iterator[Diagnostic]:
    related, options = _TRANSFORM_KEYS, recipe.transforms_configs.huggingface_tokenize
    if recipe.tokenizer != "huggingface_tokenize":
        message = "needs a Hugging Face tokenizer: train_from a Hugging Face model, or huggingface_tokenize"
        yield from (
            Diagnostic(key, message, related)
            for key in ("added_tokens", "chat_template", "chat_template_kwargs")
            if getattr(recipe, key)
        )
        return
    if recipe.model.has_encoder:
        keys = (
            key
            for key in ("chat_template", "chat_template_kwargs")
            if getattr(recipe, key) not in (None, {}, "none")
        )
        yield from (
            Diagnostic(key, "is for language models, and this is an encoder-decoder", related) for key in keys
        )
    if not recipe.training.train_from and not (options and (options.path or options.huggingface_model)):
        yield Diagnostic(
            "transforms_configs.huggingface_tokenize", "needs path or huggingface_model", related
        )
    for name, corpus in recipe.data.items():
        if not tokenizers_among(recipe.transforms_of(corpus)):
            yield Diagnostic(("data", name, "transforms"), "must list huggingface_tokenize, as the others do")


def _corpus_conflicts(recipe: RecipeKeys) -> Iterator[Diagnostic]:
    architecture, needs_targets = ("model.architecture",), recipe.objective.needs.reading != "prompts"
    for name, corpus in recipe.data.items():
        if recipe.model.has_encoder and corpus.path_txt:
            message = "running text needs model.architecture: transformer_lm"
            yield Diagnostic(("data", name, "path_txt"), message, architecture)
        elif recipe.model.has_encoder and corpus.path_src and not corpus.path_tgt and needs_targets:
            message = "is missing; or set model.architecture: transformer_lm to train on path_src alone"
            yield Diagnostic(("data", name, "path_tgt"), message, architecture)
        if is_validation(name) and corpus.valid_fraction:
            yield Diagnostic(("data", name, "valid_fraction"), "belongs on a training corpus")
    training = recipe.training
    if recipe.packs_text and training.batch_type == "tokens" and training.batch_size < recipe.context_length:
        message = (
            f"is too small for a window of {recipe.context_length} tokens; raise it, or lower context_length"
        )
        yield Diagnostic("training.batch_size", message, ("training.context_length",))


def _score_warnings(recipe: RecipeKeys) -> Iterator[Diagnostic]:
    training = recipe.training
    if not any(corpus.has_scores for corpus in recipe.training_corpora.values()):
        yield from under(
            "training", training.unused("without scores in a training corpus", "score_threshold")
        )
    if not recipe.model.add_estimator:
        keys = ("estim_loss_lambda", "estim_loss_lambda_steps")
        yield from under("training", training.unused("without model.add_estimator", *keys))
    if not (recipe.validates and (recipe.model.has_encoder or recipe.metrics)):
        yield from recipe.unused("without a validation set to translate, or valid_metrics", "scoring_debug")
    if not (recipe.validates and comet_names(recipe.written_metrics)):
        yield from recipe.unused("without a validation set and COMET in valid_metrics", *COMET_KEYS)
    chosen = training.early_stopping_criteria
    if any(key.endswith(f".py:{chosen}") for key in recipe.metrics):
        message = (
            f"is trainkit's own `{chosen}`; to pick the best step by your function, write FILE.py:{chosen}"
        )
        yield Diagnostic("training.early_stopping_criteria", message)


def _inheritance_warnings(recipe: RecipeKeys) -> Iterator[Diagnostic]:
    training = recipe.training
    if not recipe.builds_tokenizer:
        names = [name for name in type(recipe).model_fields if "_vocab" in name or "_frequency" in name]
        names = [*SpecialTokens.model_fields, *(name for name in names if name != "share_vocab")]
        yield from recipe.unused(
            "here: the vocabulary comes with the tokenizer", *names, "vocab_size_multiple"
        )
    if training.train_from:
        yield from under("training", training.unused("with train_from", "param_init", "param_init_method"))
    if training.zero_out_prompt_loss and not recipe.reads_prompts:
        yield Diagnostic(
            "training.zero_out_prompt_loss", "has no effect: no corpus gives a language model prompts"
        )


def _data_warnings(recipe: RecipeKeys) -> Iterator[Diagnostic]:
    for name, corpus in recipe.data.items():
        if corpus.weight != 1 and is_validation(name):
            yield Diagnostic(("data", name, "weight"), "has no effect on a validation set")
        elif corpus.weight != 1 and recipe.training.passes:
            yield Diagnostic(("data", name, "weight"), "only orders the data: an epoch reads each line once")
