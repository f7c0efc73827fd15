"""Assembles a recipe's codec, and chooses the transforms that the model is saved with."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date
from pathlib import Path

from trainkit.config.recipe import Recipe
from trainkit.config.sections.data import is_validation
from trainkit.config.sections.tokenizers import SAMPLING_KEYS, SIDES, Side, SpecialTokens, SubwordKind
from trainkit.config.sections.transform_options import AFFIX_KEYS, AMENDED, TransformKeys
from trainkit.config.sections.transforms import (
    DOCIFY,
    PAIR_FILES,
    PROMPT_END,
    SUBWORD_TOKENIZERS,
    TOKENIZERS,
    TransformsConfig,
    acts_outside_training,
    tokenizers_among,
    with_docify,
    with_tokenizer,
)
from trainkit.data.codec.base import NativeCodec, TextCodec
from trainkit.data.codec.hf import Framing, HFCodec
from trainkit.data.corpus.corpora import Corpora, Corpus
from trainkit.data.transforms.base import Markers, Subwords, TransformContext
from trainkit.data.transforms.pair_lists import PairLists, read_pair_lists
from trainkit.data.transforms.pipeline import TransformPipeline
from trainkit.errors import UserError
from trainkit.hub.models import fetch_model
from trainkit.readers.lines import read_lines
from trainkit.readers.words import NEWLINE, SPACE, TAB
from trainkit.tokenization.bpe import Merges
from trainkit.tokenization.chat.templates import NAMED_TEMPLATES, markers_of
from trainkit.tokenization.hf import HFTokenizer
from trainkit.tokenization.sentencepiece import MAX_NBEST, SubwordModel
from trainkit.tokenization.vocabulary import Vocabulary, complete, most_frequent, read_counts

logger = logging.getLogger(__name__)


def load_codec(recipe: Recipe, inherited: TextCodec | None = None) -> TextCodec:
    """The recipe's codec, with the tokenizer as its only transform. `inherited` is `train_from`'s."""
    pair_lists = recipe_pair_lists(recipe, inherited)
    return replace(
        _tokenizer_codec(recipe, inherited), pair_lists=pair_lists, markers=_markers(recipe, inherited)
    )


def recipe_pair_lists(recipe: Recipe, inherited: TextCodec | None = None) -> PairLists:
    names = list(filter(recipe.uses, PAIR_FILES))
    return read_pair_lists(names, recipe.transforms_configs, inherited.pair_lists if inherited else {})


def _markers(recipe: Recipe, inherited: TextCodec | None = None) -> Markers:
    """A model goes on knowing the markers that it was trained with."""
    own = recipe.transforms_configs.markers(list(filter(recipe.uses, PAIR_FILES)))
    known = inherited.markers if inherited else {}
    return {
        side: list(dict.fromkeys([*known.get(side, ()), *own.get(side, ())])) for side in {**known, **own}
    }


def _tokenizer_codec(recipe: Recipe, inherited: TextCodec | None) -> TextCodec:
    if inherited:
        inherited = replace(
            inherited, transforms=tokenizers_among(inherited.transforms), keys=TransformKeys()
        )
    if isinstance(inherited, NativeCodec):
        for side, model in sentencepiece_models(recipe, inherited.subwords).items():
            _check_sampling(recipe, side, model)
        return replace(inherited, options=_inherited_options(recipe, inherited))
    if isinstance(inherited, HFCodec) or recipe.tokenizer == "huggingface_tokenize":
        return _amended(inherited if isinstance(inherited, HFCodec) else _named_codec(recipe), recipe)
    return _built_codec(recipe)


def load_subword_model(path: Path, kind: SubwordKind) -> SubwordModel | Merges:
    return Merges.load(path) if kind == "bpe" else SubwordModel.load(path)


def load_subwords(recipe: Recipe) -> Subwords:
    options = recipe.subword_options
    files = {
        side: (recipe.subword_model_path(side), options.kind(side))
        for side in recipe.sides
        if recipe.tokenizer in SUBWORD_TOKENIZERS and options.kind(side) != "none"
    }
    models = {file: load_subword_model(*file) for file in dict.fromkeys(files.values())}
    return {side: models[file] for side, file in files.items()}


def native_context(
    recipe: Recipe, subwords: Subwords, keys: TransformKeys | None = None, pair_lists: PairLists | None = None
) -> TransformContext:
    """The context of the pipelines that run before a vocabulary exists."""
    return TransformContext(
        recipe.transforms_configs,
        subwords,
        specials=frozenset(recipe.special_tokens()),
        end_token=recipe.eos_token,
        translates=recipe.model.has_encoder,
        keys=keys,
        pair_lists=pair_lists or {},
        markers=_markers(recipe),
    )


def sentencepiece_models(recipe: Recipe, subwords: Subwords) -> dict[Side, SubwordModel]:
    """The models whose pieces are the vocabulary's tokens. `onmt_tokenize` marks pieces differently."""
    models = {side: each for side, each in subwords.items() if isinstance(each, SubwordModel)}
    return {} if recipe.tokenizer == "onmt_tokenize" else models


def _inherited_options(recipe: Recipe, inherited: NativeCodec) -> TransformsConfig:
    """The model decides how `onmt_tokenize` splits, and the recipe only how it samples."""
    options = recipe.transforms_configs
    if inherited.tokenizer_name != "onmt_tokenize":
        return options
    given, saved = options.of("onmt_tokenize"), inherited.options.of("onmt_tokenize")
    merged = saved.model_copy(update={key: getattr(given, key) for key in SAMPLING_KEYS})
    if any(given.rules(side) != saved.rules(side) for side in recipe.sides):
        logger.warning("onmt_tokenize splits text as train_from's model does, not as this recipe says")
    return options.model_copy(update={"onmt_tokenize": merged})


def _named_codec(recipe: Recipe) -> HFCodec:
    options = recipe.transforms_configs.huggingface_tokenize
    assert options
    named = Path(options.path or options.huggingface_model or "")
    tokenizer = HFTokenizer.load(
        named if options.path or named.exists() else fetch_model(str(named), weights=False).folder
    )
    return HFCodec.of(tokenizer, len(tokenizer.tokens), Framing(), translates=recipe.model.has_encoder)


def _amended(codec: HFCodec, recipe: Recipe) -> HFCodec:
    template = _template(recipe.chat_template) if recipe.chat_template else codec.tokenizer.chat_template
    today = date.fromisoformat(recipe.chat_date) if recipe.chat_date else None
    added = [*recipe.added_tokens, *markers_of(recipe.chat_template or ""), *_markers(recipe).get("src", ())]
    # Many such tokenizers have no token for a line break, and the others merge it with its neighbours.
    codec = codec.amended(added + [NEWLINE] * recipe.uses(DOCIFY), template, today)
    tokenizer = codec.tokenizer.with_variables(recipe.chat_template_kwargs)
    return replace(codec, tokenizer=tokenizer, options=recipe.transforms_configs)


def _template(given: str) -> str | None:
    if given.lower() == "none":
        return None
    if "{{" in given or "{%" in given or given in NAMED_TEMPLATES:
        return NAMED_TEMPLATES.get(given, given)
    if not os.path.isfile(given):  # noqa: PTH113 (Path.is_file raises on a long name)
        known = ", ".join([*NAMED_TEMPLATES, "none"])
        raise UserError(f"chat_template: `{given[:80]}` is not a file, a Jinja template or one of {known}")
    return "\n".join(read_lines(Path(given)))


def _built_codec(recipe: Recipe) -> NativeCodec:
    subwords = load_subwords(recipe)
    models = sentencepiece_models(recipe, subwords)
    for side, model in models.items():
        _check_sampling(recipe, side, model)
    for warning in dict.fromkeys(
        text for side in models for text in _ignored_options(recipe, side, models[side])
    ):
        logger.warning("%s", warning)
    owners = {side: recipe.vocabulary_side(side) for side in recipe.sides}
    added = _added_tokens(recipe, subwords)
    vocabularies = {
        owner: _vocabulary(recipe, owner, models, added[owner]) for owner in dict.fromkeys(owners.values())
    }
    return NativeCodec(
        vocabularies={side: vocabularies[owner] for side, owner in owners.items()},
        subwords=subwords,
        specials=SpecialTokens(**{name: getattr(recipe, name) for name in SpecialTokens.model_fields}),
        transforms=[recipe.tokenizer] if recipe.tokenizer else [],
        options=recipe.transforms_configs,
    )


def _added_tokens(recipe: Recipe, subwords: Subwords) -> dict[Side, list[str]]:
    """What transforms bring in, for a corpus or for prediction, by the side that owns the vocabulary."""
    added: dict[Side, set[str]] = {side: set() for side in SIDES}
    for corpus in recipe.data.values():
        listed = recipe.transforms_of(corpus)
        lasting = list(filter(acts_outside_training, listed))
        for names, keys in ((listed, corpus), (lasting, corpus), (lasting, None)):
            pipeline = TransformPipeline(names, native_context(recipe, subwords, keys))
            for side in SIDES:
                added[recipe.vocabulary_side(side) if recipe.model.has_encoder else "src"].update(
                    pipeline.added_tokens(side)
                )
    # Sorted, so that the order of the corpora does not decide any id.
    return {side: sorted(tokens - set(recipe.special_tokens())) for side, tokens in added.items()}


def _vocabulary(
    recipe: Recipe, side: Side, subwords: Mapping[Side, SubwordModel], added: list[str]
) -> Vocabulary:
    specials, path = recipe.special_tokens(), recipe.vocabulary_path(side)
    served = [model for each, model in subwords.items() if recipe.vocabulary_side(each) == side]
    pieces = list(dict.fromkeys(piece for model in served for piece in model.pieces()))
    size_key, frequency_key = f"{side}_vocab_size", f"{side}_words_min_frequency"
    size, min_frequency = getattr(recipe, size_key), getattr(recipe, frequency_key)
    if path is None:
        tokens = list(dict.fromkeys([*pieces, NEWLINE]))
        if min_frequency or (recipe.given(size_key) and len(pieces) > size):
            key = frequency_key if min_frequency else size_key
            logger.warning(
                "%s has no effect without %s_vocab: all %d pieces are kept", key, side, len(pieces)
            )
    else:
        counts = read_counts(path)
        tokens = most_frequent(
            counts, max(0, size - len(specials) - len(added)), min_frequency, [*specials, *added]
        )
        if served and all(each.is_lossless for each in served) and len(pieces) < size and not min_frequency:
            # Text that needs a piece would be lost without it.
            tokens = list(dict.fromkeys([*tokens, *pieces]))
        if not set(tokens) - {*specials, *added}:
            raise UserError(f"{path}: no token is left of this vocabulary; check {frequency_key}")
        if len(tokens) < len(counts):
            logger.info("Keeping %d of the %d tokens in %s", len(tokens), len(counts), path)
        if pieces and 2 * len(set(pieces).intersection(tokens)) < min(len(pieces), len(tokens)):
            logger.warning(
                "%s shares few tokens with the SentencePiece model, so most text will be unknown", path
            )
        if recipe.uses("characters") and _are_mostly_words(tokens, specials):
            hint = "delete it to have it built, or name another file"
            logger.warning("%s holds words or pieces, but this recipe uses characters; %s", path, hint)
        if NEWLINE not in tokens and any(corpus.path_txt for corpus in recipe.data.values()):
            tokens.append(NEWLINE)
    tokens = list(dict.fromkeys([*tokens, *added]))
    return Vocabulary(complete(tokens, specials, recipe.vocab_size_multiple), recipe.unk_token)


def _are_mostly_words(tokens: Sequence[str], specials: Sequence[str]) -> bool:
    """A large list of words holds most letters too, so the share of unknown tokens would not show it."""
    ordinary = set(tokens) - {*specials, NEWLINE, SPACE, TAB}
    return 2 * sum(len(token) > 1 for token in ordinary) > len(ordinary)


def _check_sampling(recipe: Recipe, side: Side, model: SubwordModel) -> None:
    options = recipe.transforms_configs.sentencepiece
    if not options.samples(side):
        return
    (nbest, alpha), key = options.sampling(side), f"transforms_configs.sentencepiece.{side}_subword"
    described = f"{recipe.subword_model_path(side)} is a {model.kind} model"
    if model.kind not in ("unigram", "bpe"):
        raise UserError(f"{key}_nbest: {described}, which splits text in only one way; set it to 1")
    if model.kind == "bpe" and not 0 < alpha <= 1:
        raise UserError(f"{key}_alpha: {described}, so this is the chance to drop a merge; try 0.1")
    if model.kind == "unigram" and nbest > MAX_NBEST:
        raise UserError(f"{key}_nbest: is more than {MAX_NBEST}; -1 samples among all splits")


def _ignored_options(recipe: Recipe, side: Side, model: SubwordModel) -> list[str]:
    """The training options that the recipe changes, but that the existing model was not trained with."""
    options, path = recipe.transforms_configs.sentencepiece, recipe.subword_model_path(side)
    changed = [
        name
        for name in options.TRAINING_KEYS
        if getattr(options, name) != type(options).model_fields[name].default
    ]
    trained_with = model.training_options() if changed else {}
    return [
        f"transforms_configs.sentencepiece.{name} has no effect: {path} exists, and has {trained_with[name]}"
        for name in changed
        if trained_with[name] != getattr(options, name)
    ]


def separate_prompts(corpora: Corpora, codec: TextCodec) -> None:
    """Puts a line break between a plain prompt and its reply, where they would run together.

    It uses the `suffix` transform, so that the model is saved with it and prediction adds it too.
    """
    if codec.translates or codec.separates_texts:
        return
    everything = dict.fromkeys([*corpora.training, *corpora.validation])
    plain = [
        each for each in everything if each.layout == "pairs" or (each.layout == "prompts" and not codec.chat)
    ]
    separators = {"prefix", "suffix", PROMPT_END}
    if any(separators & set(each.transforms) for each in plain) or not any(map(_runs_together, plain)):
        return
    if NEWLINE in codec.output_vocabulary or codec.tokenizer_name == "huggingface_tokenize":
        logger.info(
            "A line break separates each prompt from its reply; the suffix transform sets another text"
        )
        for corpus in plain:
            corpus.transforms = ["suffix", *corpus.transforms]
            corpus.config = corpus.config.model_copy(update={"src_suffix": NEWLINE})


def _runs_together(corpus: Corpus) -> bool:
    """A completion that goes on with its prompt's sentence brings its own space."""
    span = next(corpus.shuffled(0, len(corpus), 0))
    answered = ((each, each.texts.get("tgt", (each.extra or {}).get("reference"))) for each in span.records())
    pairs = [(each.texts["src"], reply) for each, reply in answered if reply is not None]
    joints = (
        prompt.replace(NEWLINE, "\n")[-1:] + reply.replace(NEWLINE, "\n")[:1] for prompt, reply in pairs
    )
    return 2 * sum(not any(map(str.isspace, each)) for each in joints) > len(pairs)


def for_prediction(codec: TextCodec, recipe: Recipe, corpora: Sequence[Corpus]) -> TextCodec:
    """The codec with the transforms that the model is saved with, for `predict` and `evaluate`.

    They are one corpus's: `valid` if possible, as that stands for the task. A corpus that is already
    tokenized says nothing about raw text.
    """
    tokenizer = codec.tokenizer_name
    choices = _ambiguous_affixes(recipe, corpora)
    affixes = {key.partition("_")[2] for key in choices}
    chosen = min(
        corpora,
        key=lambda each: (
            tokenizer is not None and tokenizer not in each.transforms,
            each.name != "valid",
            not is_validation(each.name),
            not affixes <= set(each.transforms),
        ),
    )
    names = with_docify(_inference_transforms(chosen, tokenizer), [each.transforms for each in corpora])
    keys = {
        key: getattr(chosen.config, key)
        for name in _by_corpus(names, recipe)
        for key in AMENDED[name].model_fields
    }
    if not choices and any(_treatment(each, recipe) != _treatment(chosen, recipe) for each in corpora):
        logger.info(
            "The corpora are transformed in different ways. Prediction follows corpus %s", chosen.name
        )
    answers = chosen.layout in ("pairs", "prompts", "conversations")
    return replace(
        codec, transforms=names, keys=TransformKeys(**keys), answers=answers, affix_choices=choices
    )


def _ambiguous_affixes(recipe: Recipe, corpora: Sequence[Corpus]) -> dict[str, list[str]]:
    """The affixes that distinguish the training corpora, unless something says which one an input gets."""
    if any(is_validation(each.name) for each in corpora):
        return {}
    choices = {}
    for key in AFFIX_KEYS:
        name = key.partition("_")[2]
        found = {getattr(each.config, key) if name in each.transforms else "" for each in corpora}
        if len(found) > 1 and name in _by_corpus([name], recipe):
            choices[key] = sorted(found)
    return choices


def _inference_transforms(corpus: Corpus, tokenizer: str | None) -> list[str]:
    names = with_tokenizer(corpus.transforms, tokenizer) if tokenizer else corpus.transforms
    return list(filter(acts_outside_training, names))


def _by_corpus(names: Sequence[str], recipe: Recipe) -> list[str]:
    """As in eole, an affix under `transforms_configs` is the one meant for prediction."""
    return [
        name
        for name in names
        if name == "normalize" or (name in AMENDED and recipe.transforms_configs.of(name) == AMENDED[name]())
    ]


def _treatment(corpus: Corpus, recipe: Recipe) -> list[object]:
    names = [name for name in _inference_transforms(corpus, None) if name not in TOKENIZERS]
    return [names, recipe.transforms_configs.settings(_by_corpus(names, recipe), corpus.config)]
