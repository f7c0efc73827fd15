"""The checks on transforms that need the whole recipe."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from trainkit.config.data import CorpusConfig
from trainkit.config.section import Diagnostic, Section
from trainkit.config.tokenizer_options import MODEL_KEYS, OnmtTokenizeConfig, SubwordConfig
from trainkit.config.transform_options import AMENDED
from trainkit.config.transforms import FILTERS, PROMPT_END, is_plugin, tokenizers_among

if TYPE_CHECKING:
    from trainkit.config.recipe import Recipe

_BASIS = ("transforms", "data")


def option_conflicts(recipe: "Recipe") -> Iterator[Diagnostic]:
    yield from _second_tokenizer(recipe)
    yield from _missing_model(recipe)
    configs = recipe.transforms_configs
    listed = dict.fromkeys(name for corpus in recipe.data.values() for name in recipe.transforms_of(corpus))
    for name in (each for each in listed if is_plugin(each) and each not in configs.plugins):
        for diagnostic in configs.plugin_conflicts(name):
            yield Diagnostic(("transforms_configs", *diagnostic.paths[0]), diagnostic.message)


def _second_tokenizer(recipe: "Recipe") -> Iterator[Diagnostic]:
    """Prediction has no corpus to ask, so all corpora must split their text in one way."""
    users: dict[str, str] = {}
    for name, corpus in recipe.data.items():
        # A list with two of them is reported where it stands.
        if len(listed := tokenizers_among(recipe.transforms_of(corpus))) == 1:
            users.setdefault(listed[0], name)
    if len(users) > 1:
        uses = ", but ".join(f"corpus {name} uses {tokenizer}" for tokenizer, name in users.items())
        culprit = [name for name in users.values() if recipe.data[name].transforms][-1]
        yield Diagnostic(("data", culprit, "transforms"), f"{uses}; a model has one tokenizer, so keep one")


def _missing_model(recipe: "Recipe") -> Iterator[Diagnostic]:
    if not recipe.builds_tokenizer or recipe.tokenizer not in ("bpe", "onmt_tokenize"):
        return
    options = recipe.subword_options
    if side := next(
        (each for each in recipe.sides if options.kind(each) != "none" and not options.model(each)), None
    ):
        maker = "`subword-nmt learn-bpe`" if options.kind(side) == "bpe" else "SentencePiece"
        key = f"transforms_configs.{recipe.tokenizer}.{side}_subword_model"
        yield Diagnostic(key, f"is missing; name the file that {maker} wrote", _BASIS)


def transform_warnings(recipe: "Recipe") -> Iterator[Diagnostic]:
    for name, options in recipe.transforms_configs:
        for diagnostic in _option_warnings(recipe, name, options) if options is not None else ():
            yield Diagnostic(
                ("transforms_configs", name, *filter(None, diagnostic.paths[0])), diagnostic.message
            )
    for name, corpus in recipe.data.items():
        for diagnostic in _corpus_warnings(recipe, corpus):
            yield Diagnostic(("data", name, *diagnostic.paths[0]), diagnostic.message)
    yield from _list_warnings(recipe)


def _option_warnings(recipe: "Recipe", name: str, options: object) -> Iterator[Diagnostic]:
    if not recipe.uses(name):
        if not isinstance(options, Section) or options != type(options)():
            yield Diagnostic("", "has no effect: no corpus lists this transform")
        return
    if not isinstance(options, Section):
        return
    if isinstance(options, SubwordConfig) and not recipe.builds_tokenizer:
        yield from options.idle("with train_from", *MODEL_KEYS, *getattr(options, "TRAINING_KEYS", ()))
    if name == "huggingface_tokenize" and recipe.training.train_from:
        yield from options.idle("with train_from", "path", "huggingface_model")
    if not recipe.model.has_encoder and name not in AMENDED:
        target_keys = [key for key in type(options).model_fields if key.startswith("tgt_")]
        unlike = [key for key in target_keys if getattr(options, key) != getattr(options, f"src{key[3:]}")]
        yield from options.idle("in a language model; the src_ key decides", *unlike)


def _corpus_warnings(recipe: "Recipe", corpus: CorpusConfig) -> Iterator[Diagnostic]:
    listed = recipe.transforms_of(corpus)
    for name in AMENDED:
        if name not in listed:
            yield from corpus.idle_without(name)
        elif not (recipe.model.has_encoder or corpus.has_answers) and name in ("prefix", "suffix"):
            yield from corpus.idle("on lines with no target", f"tgt_{name}")
    for name in (*FILTERS, PROMPT_END):
        if corpus.path_txt and name in listed:
            yield Diagnostic("path_txt", f"running text is split, so {name} skips it")
    if recipe.tokenizer and recipe.tokenizer not in listed:
        message = f"leaves out {recipe.tokenizer}, so this corpus must already be split into pieces"
        yield Diagnostic("transforms", message)


def _list_warnings(recipe: "Recipe") -> Iterator[Diagnostic]:
    configs = recipe.transforms_configs
    for name in filter(recipe.uses, ("prefix", "suffix")):
        if all(configs.of(name, corpus) == AMENDED[name]() for corpus in recipe.data.values()):
            yield Diagnostic("transforms", f"{name} has no effect: no corpus has a src_{name} or tgt_{name}")
    if recipe.uses(PROMPT_END) and not recipe.marks_prompts:
        need = "a language model" if recipe.model.has_encoder else "training.zero_out_prompt_loss: true"
        yield Diagnostic("transforms", f"{PROMPT_END} has no effect without {need}")
    options = recipe.subword_options
    is_onmt = isinstance(options, OnmtTokenizeConfig) and recipe.builds_tokenizer
    if is_onmt and options.kind("src") == configs.of("onmt_tokenize").src_onmttok_kwargs.mode == "none":
        hint = "set src_subword_type, or a mode in src_onmttok_kwargs"
        yield Diagnostic("transforms_configs.onmt_tokenize", f"makes each line one token; {hint}")
