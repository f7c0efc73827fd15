"""Chooses the transforms that a model is saved with, and that `predict` and `evaluate` then apply."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from trainkit.config.data import is_validation
from trainkit.config.recipe import Recipe
from trainkit.config.transform_options import AFFIX_KEYS, AMENDED, TransformKeys
from trainkit.config.transforms import TOKENIZERS, acts_outside_training, with_tokenizer
from trainkit.data.codec import TextCodec
from trainkit.data.corpus import Corpus

logger = logging.getLogger(__name__)


def for_prediction(codec: TextCodec, recipe: Recipe, corpora: Sequence[Corpus]) -> TextCodec:
    """Prediction treats its input as one corpus is treated: `valid` if it can, as that stands for the task.

    A corpus that comes already split says nothing about raw text.
    """
    tokenizer = codec.tokenizer_name
    choices = _open_choices(recipe, corpora)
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
    names = _lasting(chosen, tokenizer)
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


def _open_choices(recipe: Recipe, corpora: Sequence[Corpus]) -> dict[str, list[str]]:
    """The affixes that tell the training corpora apart, unless something says which one an input gets."""
    if any(is_validation(each.name) for each in corpora):
        return {}
    choices = {}
    for key in AFFIX_KEYS:
        name = key.partition("_")[2]
        found = {getattr(each.config, key) if name in each.transforms else "" for each in corpora}
        if len(found) > 1 and name in _by_corpus([name], recipe):
            choices[key] = sorted(found)
    return choices


def _lasting(corpus: Corpus, tokenizer: str | None) -> list[str]:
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
    own = [name for name in _lasting(corpus, None) if name not in TOKENIZERS]
    return [own, recipe.transforms_configs.settings(_by_corpus(own, recipe), corpus.config)]
