"""Options of the transforms that join lines, add terms, tags or fuzzy matches, or add BART's noise."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import AfterValidator
from pydantic_core import PydanticCustomError

from trainkit.config.sections.tokenizers import SIDES, Side
from trainkit.config.sections.transform_options import TransformOptions
from trainkit.options import Count, Diagnostic, Integer, Positive, Text, option

_FUZZY = "｟fuzzy｠"
_LANGUAGE = re.compile(r"([a-z]{2,3})(_\w+)?")


def _marker(token: str) -> str:
    if not re.fullmatch(r"\S+", token):
        raise PydanticCustomError("marker", "must be one token, with no spaces")
    return token


def _numbered(token: str) -> str:
    if token.count("#") != 1:
        raise PydanticCustomError("tag", "must hold one #, which stands for the tag's number")
    return token


def _language(name: str) -> str:
    if not _LANGUAGE.fullmatch(name):
        raise PydanticCustomError("language", "must be a language code, such as en; trainkit runs no spaCy")
    return name


Marker = Annotated[str, AfterValidator(_marker)]
Tag = Annotated[Marker, AfterValidator(_numbered)]
Language = Annotated[str, AfterValidator(_language)]


def _fraction(default: float, description: str) -> Any:
    return option(default, description, ge=0, le=1)


def _distinct(options: TransformOptions, *keys: str) -> Iterator[Diagnostic]:
    for place, key in enumerate(keys):
        if same := [each for each in keys[:place] if getattr(options, each) == getattr(options, key)]:
            yield Diagnostic(key, f"must differ from {same[0]}", (same[0],))


class DocifyConfig(TransformOptions):
    """Joins consecutive lines into one example, with ｟newline｠ between them."""

    doc_length: Positive = option(200, "The most tokens on each side of joined lines.")
    max_context: Count = option(1, "The most lines that join the first. 0 joins none.")

    def warnings(self) -> Iterator[Diagnostic]:
        if not self.max_context:
            yield from self.unused("while max_context is 0", "doc_length")


class TerminologyConfig(TransformOptions):
    """Writes the translation of a listed term after that term in the source."""

    termbase_path: Text | None = option(None, "Lines of `source term<TAB>target term`.")
    src_spacy_language_model: Language | None = option(
        None, "The source's language, as `en` or `en_core_web_sm`, to match inflected forms. Unset: none."
    )
    tgt_spacy_language_model: Language | None = option(None, "The same for the target.")
    term_corpus_ratio: float = _fraction(0.3, "The chance that a training example gets its terms.")
    term_example_ratio: float = option(
        0.2, "The most terms in a training example, for each of its words. One is always allowed.", gt=0, le=1
    )
    src_term_stoken: Marker = option("｟src_term_start｠", "Goes before the term.")
    tgt_term_stoken: Marker = option("｟tgt_term_start｠", "Goes between the term and its translation.")
    tgt_term_etoken: Marker = option("｟tgt_term_end｠", "Goes after the translation.")
    term_source_delimiter: Marker = option(_FUZZY, "The source is left alone from this token on.")

    def language(self, side: Side) -> str | None:
        name: str | None = getattr(self, f"{side}_spacy_language_model")
        return name and name.partition("_")[0]

    @property
    def markers(self) -> list[str]:
        return [self.src_term_stoken, self.tgt_term_stoken, self.tgt_term_etoken]

    def conflicts(self) -> Iterator[Diagnostic]:
        keys = "term_source_delimiter", "src_term_stoken", "tgt_term_stoken", "tgt_term_etoken"
        return _distinct(self, *keys)

    def warnings(self) -> Iterator[Diagnostic]:
        for side in SIDES:
            if getattr(self, key := f"{side}_spacy_language_model") != (language := self.language(side)):
                message = f"only gives the language, as lemmas come from simplemma; write `{language}`"
                yield Diagnostic(key, message)


class InlineTagsConfig(TransformOptions):
    """Puts numbered tags at a phrase and at its translation, in training examples."""

    tags_dictionary_path: Text | None = option(None, "Lines of `source phrase<TAB>target phrase`.")
    tags_corpus_ratio: float = _fraction(0.1, "The chance that a training example gets tags.")
    max_tags: Positive = option(12, "The most phrases that are tagged in an example.", le=1000)
    paired_stag: Tag = option("｟ph_#_beg｠", "The tag that opens a pair. # is its number.")
    paired_etag: Tag = option("｟ph_#_end｠", "The tag that closes a pair.")
    isolated_tag: Tag = option("｟ph_#_std｠", "A tag that stands alone.")
    src_delimiter: Marker = option(_FUZZY, "The source is left alone from this token on.")

    @property
    def markers(self) -> list[str]:
        """The first number is at most `max_tags`, and so is the count."""
        forms = self.paired_stag, self.paired_etag, self.isolated_tag
        return [form.replace("#", str(number)) for number in range(1, 2 * self.max_tags) for form in forms]

    def conflicts(self) -> Iterator[Diagnostic]:
        return _distinct(self, "paired_stag", "paired_etag", "isolated_tag")


class FuzzyMatchConfig(TransformOptions):
    """Appends to the source the translation of the most similar sentence in a translation memory."""

    tm_path: Text | None = option(None, "The translation memory: lines of `source<TAB>target`.")
    tm_delimiter: Text = option("\t", "What stands between a source and its target in that file.")
    fuzzy_corpus_ratio: float = _fraction(0.1, "The chance that a training example is looked up.")
    fuzzy_threshold: float = option(70, "The least similarity of a match, from 0 to 100.", ge=0, le=100)
    fuzzy_token: Marker = option(_FUZZY, "Goes between the source and the match.")
    fuzzymatch_min_length: Count = option(4, "The fewest characters of a source, in the data or the memory.")
    fuzzymatch_max_length: Positive = option(70, "The most characters of such a source.")

    @property
    def markers(self) -> list[str]:
        return [self.fuzzy_token]

    def conflicts(self) -> Iterator[Diagnostic]:
        if self.fuzzymatch_min_length > self.fuzzymatch_max_length:
            message = f"is more than fuzzymatch_max_length ({self.fuzzymatch_max_length})"
            yield Diagnostic("fuzzymatch_min_length", message, ("fuzzymatch_max_length",))


class BartConfig(TransformOptions):
    """Corrupts the source of training examples, as BART's pre-training does."""

    permute_sent_ratio: float = _fraction(0.0, "The fraction of the sentences that are shuffled.")
    mask_ratio: float = _fraction(0.0, "The fraction of the subwords or words that are masked.")
    mask_length: Literal["subword", "word", "span-poisson"] = option(
        "subword", "What is masked at once: a token, a word, or a span of words."
    )
    poisson_lambda: float = option(3.0, "The mean number of words in a span.", ge=0.1, le=100)
    replace_length: Integer = option(
        -1, "How many masks replace what is masked at once: 0, 1, or -1 for one a token.", ge=-1, le=1
    )
    insert_ratio: float = _fraction(0.0, "The masks that are inserted, as a fraction of the tokens.")
    random_ratio: float = _fraction(0.0, "The chance that a random token takes the place of a mask.")
    rotate_ratio: float = _fraction(0.0, "The chance that a source is rotated, to start at a random token.")

    @property
    def is_idle(self) -> bool:
        return not (self.permute_sent_ratio or self.mask_ratio or self.insert_ratio or self.rotate_ratio)

    def warnings(self) -> Iterator[Diagnostic]:
        if not self.mask_ratio:
            yield from self.unused("while mask_ratio is 0", "mask_length", "replace_length", "poisson_lambda")
        elif self.mask_length != "span-poisson":
            yield from self.unused("without mask_length: span-poisson", "poisson_lambda")
        if not (self.insert_ratio or (self.mask_ratio and self.replace_length)):
            yield from self.unused("while no mask is written", "random_ratio")
