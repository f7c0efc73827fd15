"""Options of the transforms that rewrite or drop examples, and their per-corpus overrides."""

from collections.abc import Iterator
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, Field
from pydantic_core import PydanticCustomError

from trainkit.options import Diagnostic, OneOrMore, Positive, Section, Text, option

AFFIX_KEYS = ("src_prefix", "tgt_prefix", "src_suffix", "tgt_suffix")
FIRST_CLEAN_DEFAULTS = {
    "scripts_ok": ["Latin", "Common"],
    "src_tgt_ratio": 2,
    "avg_tok_min": 3,
    "avg_tok_max": 20,
}
"""The defaults of `clean` that differ in the first edition of the defaults, which are eole's."""


class TransformOptions(Section):
    """Base class of a transform's options. Fields are pydantic's, and an unknown key is an error."""


Options = TypeVar("Options", bound=TransformOptions)


class FilterTooLongConfig(TransformOptions):
    """Drops training examples by their number of tokens at this point in the list of transforms."""

    src_seq_length: Positive = option(192, "The longest source, or language model's line, that is kept.")
    tgt_seq_length: Positive = option(192, "The longest target that is kept.")


class FilterTooShortConfig(TransformOptions):
    """Drops training examples by their number of tokens at this point in the list of transforms."""

    src_seq_length: Positive = option(48, "The shortest source, or language model's line, that is kept.")
    tgt_seq_length: Positive = option(48, "The shortest target that is kept.")


class PrefixConfig(TransformOptions):
    """Used in prediction, and for each corpus that sets no prefix."""

    src_prefix: str = option("", "Put before each source.")
    tgt_prefix: str = option("", "Put before each target.")


class SuffixConfig(TransformOptions):
    """Used in prediction, and for each corpus that sets no suffix."""

    src_suffix: str = option("", "Put after each source.")
    tgt_suffix: str = option("", "Put after each target.")


class NormalizeConfig(TransformOptions):
    """Moses punctuation normalization. A corpus may override each key."""

    src_lang: str = option("", "The source's language, such as `en`, for the rules on quotes and numbers.")
    tgt_lang: str = option("", "The target's language.")
    penn: bool = option(True, "Rewrite the Penn Treebank's quotes.")
    norm_quote_commas: bool = option(True, "Order a closing quote and a comma as the language does.")
    norm_numbers: bool = option(True, "Rewrite a no-break space between digits.")
    pre_replace_unicode_punct: bool = option(False, "First rewrite full-width punctuation and digits.")
    post_remove_control_chars: bool = option(False, "Then remove control characters.")


def _script(name: str) -> str:
    import regex

    try:
        if regex.fullmatch(r"[\w =]+", name) and regex.compile(rf"\p{{{name}}}"):
            return name
    except regex.error:
        pass
    raise PydanticCustomError("script", "must be a Unicode script, such as Latin, Cyrillic, Han or Common")


Scripts = OneOrMore[Annotated[str, AfterValidator(_script)]]
Ratio = Annotated[float, Field(ge=1)]
WordLength = Annotated[float, Field(ge=0)]


class CleanConfig(TransformOptions):
    """Drops training examples that look like noise. A corpus may override each key."""

    src_eq_tgt: bool = option(True, "Drop a pair whose sides are equal.")
    same_char: bool = option(True, "Drop text with a character, other than a digit, four times in a row.")
    same_word: bool = option(True, "Drop text with a word or phrase three times in a row.")
    scripts_ok: Scripts = option([], "Drop text with any other script. Empty is off.")
    scripts_nok: Scripts = option([], "Drop text with any of these scripts.")
    src_tgt_ratio: Ratio | None = option(
        None, "Maximum ratio of the sides' word counts, each plus 1. Unset: 3.5 in bytes, plus 10."
    )
    avg_tok_min: WordLength = option(0.0, "Minimum characters per word, spaces included.")
    avg_tok_max: WordLength | None = option(None, "Maximum characters per word, spaces included.")


class UppercaseConfig(TransformOptions):
    """Uppercases some training examples, and strips their accents."""

    upper_corpus_ratio: float = option(0.01, "The fraction of examples to uppercase.", ge=0, le=1)


def _temperature(verb: str) -> Any:
    return option(1.0, f"The probability to {verb} k tokens is proportional to exp(-k x this).", ge=0)


class SwitchOutConfig(TransformOptions):
    """Replaces tokens of training examples with random others, on both sides."""

    switchout_temperature: float = _temperature("replace")


class TokenDropConfig(TransformOptions):
    """Removes tokens of training examples, on both sides."""

    tokendrop_temperature: float = _temperature("remove")


class TokenMaskConfig(TransformOptions):
    """Replaces source tokens of training examples with `<mask>`."""

    tokenmask_temperature: float = _temperature("mask")


class PromptEndConfig(TransformOptions):
    """Finds where the prompt ends in a language model's line, for `zero_out_prompt_loss`."""

    response_patterns: Annotated[OneOrMore[Text], Field(min_length=1)] = option(
        ["Response : ｟newline｠"], "Literal texts. The prompt ends with the last of them in the line."
    )


def _override(transform: str) -> Any:
    return option(None, f"Overrides, for this corpus, that option of `{transform}`.")


class TransformKeys(Section):
    """A corpus's overrides of transform options. A model stores one corpus's, for prediction."""

    src_lang: Text | None = option(None, "The source's language, for a multilingual model or `normalize`.")
    tgt_lang: Text | None = option(None, "The target's language, such as `de` or `deu_Latn`.")
    src_prefix: str = option("", "Put before each source by the `prefix` transform.")
    tgt_prefix: str = option("", "Put before each target by the `prefix` transform.")
    src_suffix: str = option("", "Put after each source by the `suffix` transform.")
    tgt_suffix: str = option("", "Put after each target by the `suffix` transform.")
    penn: bool | None = _override("normalize")
    norm_quote_commas: bool | None = _override("normalize")
    norm_numbers: bool | None = _override("normalize")
    pre_replace_unicode_punct: bool | None = _override("normalize")
    post_remove_control_chars: bool | None = _override("normalize")
    src_eq_tgt: bool | None = _override("clean")
    same_char: bool | None = _override("clean")
    same_word: bool | None = _override("clean")
    scripts_ok: Scripts | None = _override("clean")
    scripts_nok: Scripts | None = _override("clean")
    src_tgt_ratio: Ratio | None = _override("clean")
    avg_tok_min: WordLength | None = _override("clean")
    avg_tok_max: WordLength | None = _override("clean")

    def amended(self, options: Options) -> Options:
        """The options of `prefix`, `suffix`, `normalize` or `clean`, with this corpus's overrides."""
        overrides = {key: getattr(self, key) for key in type(options).model_fields}
        # A corpus overrides both sides' affixes together, so that it can leave one side empty.
        if isinstance(options, PrefixConfig | SuffixConfig) and not any(overrides.values()):
            return options
        return options.model_copy(
            update={key: value for key, value in overrides.items() if value is not None}
        )

    def idle_without(self, transform: str) -> Iterator[Diagnostic]:
        keys = (key for key in AMENDED[transform].model_fields if not key.endswith("_lang"))
        return self.unused(f"without the {transform} transform", *keys)


AMENDED: dict[str, type[TransformOptions]] = {
    "prefix": PrefixConfig,
    "suffix": SuffixConfig,
    "normalize": NormalizeConfig,
    "clean": CleanConfig,
}
"""The transforms whose options a corpus can override."""
