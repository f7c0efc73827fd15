"""Makes a transform from its name."""

import operator
from collections.abc import Callable
from typing import Any

from trainkit.config.plugins import load_plugin
from trainkit.config.tokenizer_options import SIDES
from trainkit.config.transforms import PROMPT_END
from trainkit.data.transforms.affixes import TextAffix, TokenAffix
from trainkit.data.transforms.base import Transform
from trainkit.data.transforms.filters import Clean, LengthFilter
from trainkit.data.transforms.makings import TransformContext
from trainkit.data.transforms.noise import SwitchOut, TokenDrop, TokenMask
from trainkit.data.transforms.rewriting import MarkPromptEnd, Normalize, Uppercase

AFFIXES = ("prefix", "suffix")

TRANSFORMS: dict[str, Callable[[Any, TransformContext], Transform[Any]]] = {
    "filtertoolong": lambda options, context: LengthFilter(options, context, operator.le),
    "filtertooshort": lambda options, context: LengthFilter(options, context, operator.ge),
    "normalize": lambda options, _: Normalize(options),
    "clean": lambda options, _: Clean(options),
    "uppercase": lambda options, context: Uppercase(options.upper_corpus_ratio, context.specials),
    "switchout": lambda options, context: SwitchOut(options.switchout_temperature, context),
    "tokendrop": lambda options, context: TokenDrop(options.tokendrop_temperature, context),
    "tokenmask": lambda options, context: TokenMask(options.tokenmask_temperature, context),
    PROMPT_END: lambda options, _: MarkPromptEnd(options.response_patterns),
}
"""Each takes its own options. Tokenizers have a table of their own."""


def make_transform(name: str, context: TransformContext, *, is_split: bool) -> Transform[Any]:
    """`is_split` says that it comes after the tokenizer."""
    options = context.options_of(name)
    if name in AFFIXES:
        affixes = {side: getattr(options, f"{side}_{name}") for side in SIDES}
        return (TokenAffix if is_split else TextAffix)(affixes, is_prefix=name == "prefix")
    return TRANSFORMS[name](options, context) if name in TRANSFORMS else load_plugin(name)(options)
