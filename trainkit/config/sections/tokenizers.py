"""Options of the tokenizing transforms, and the special tokens."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator

from trainkit.options import Diagnostic, Integer, OneOrMore, Positive, Section, Text, option

Side = Literal["src", "tgt"]
SubwordKind = Literal["none", "sentencepiece", "bpe"]

SIDES: tuple[Side, ...] = ("src", "tgt")
MODEL_KEYS = ("src_subword_model", "tgt_subword_model")
SAMPLING_KEYS = ("src_subword_nbest", "tgt_subword_nbest", "src_subword_alpha", "tgt_subword_alpha")


class SpecialTokens(Section):
    """The special tokens of a vocabulary that trainkit builds. A model folder stores them."""

    unk_token: Text = option("<unk>", "The token for anything out of vocabulary.")
    pad_token: Text = option("<blank>", "The padding token. It has an id, but batches hold no padding.")
    bos_token: Text = option("<s>", "The start token.")
    eos_token: Text = option("</s>", "The end token.")
    decoder_start_token: str | None = option(
        None, "The decoder's first input. Unset: `bos_token`. Empty: a language model has none."
    )

    @property
    def start_token(self) -> str:
        return self.decoder_start_token or self.bos_token

    def special_tokens(self) -> list[str]:
        """Each distinct special token, in the order of its usual id."""
        named = (self.unk_token, self.pad_token, self.bos_token, self.eos_token, self.start_token)
        return list(dict.fromkeys(named))

    def conflicts(self) -> Iterator[Diagnostic]:
        if self.unk_token == self.eos_token:
            yield Diagnostic("unk_token", "must differ from eos_token, or an unknown word would end the text")


class SubwordConfig(Section):
    """The options that all subword tokenizers share."""

    src_subword_model: Text | None = option(None, "The source's model.")
    tgt_subword_model: Text | None = option(None, "The target's model. Unset: the source's, if that is set.")
    src_subword_nbest: Integer = option(
        1, "Sample from the n best segmentations; -1 is all, 1 is off.", ge=-1
    )
    tgt_subword_nbest: Integer = option(1, "`src_subword_nbest` for the target.", ge=-1)
    src_subword_alpha: float = option(
        0.0, "The sampling exponent of a unigram model, or the BPE-dropout rate of a BPE model.", ge=0
    )
    tgt_subword_alpha: float = option(0.0, "`src_subword_alpha` for the target.", ge=0)

    def kind(self, side: Side) -> SubwordKind:
        """The kind of that side's subword model."""
        return "sentencepiece"

    def model(self, side: Side) -> str | None:
        return (side == "tgt" and self.tgt_subword_model) or self.src_subword_model

    def sampling(self, side: Side) -> tuple[int, float]:
        """One side's (nbest, alpha)."""
        return getattr(self, f"{side}_subword_nbest"), getattr(self, f"{side}_subword_alpha")

    def samples(self, side: Side) -> bool:
        nbest, alpha = self.sampling(side)
        return {"none": False, "bpe": alpha > 0, "sentencepiece": nbest not in (0, 1)}[self.kind(side)]

    def conflicts(self) -> Iterator[Diagnostic]:
        for side in SIDES:
            if self.kind(side) == "bpe" and self.sampling(side)[1] > 1:
                yield Diagnostic(
                    f"{side}_subword_alpha", "is the probability of dropping a merge, so at most 1; try 0.1"
                )

    def warnings(self) -> Iterator[Diagnostic]:
        for side in SIDES:
            model, nbest, alpha = (f"{side}_subword_{key}" for key in ("model", "nbest", "alpha"))
            if self.kind(side) == "none":
                yield from self.unused(f"without {side}_subword_type", model, nbest, alpha)
            elif self.kind(side) == "bpe":
                yield from self.unused(f"on BPE codes; {alpha} drops merges", nbest)
            elif not self.samples(side):
                yield from self.unused(f"while {nbest} is 1", alpha)


class SentencePieceConfig(SubwordConfig):
    """Splits text into subwords. A model that does not exist yet is trained."""

    TRAINING_KEYS: ClassVar = ("model_type", "character_coverage", "byte_fallback", "user_defined_symbols")

    src_subword_model: Text | None = option(None, "The source's model. Unset: one in the run folder.")
    model_type: Literal["unigram", "bpe", "char", "word"] | None = option(
        None, "The kind of model to train. Unset: `unigram`, and for a language model `bpe`."
    )
    character_coverage: float | None = option(
        None,
        "The fraction of the text's characters that get a piece. Unset: 0.9999 with bytes, else all.",
        ge=0.98,
        le=1,
    )
    byte_fallback: bool | None = option(
        None, "Encode uncovered characters as bytes. Unset: if it has 512 pieces or more."
    )
    user_defined_symbols: OneOrMore[Text] = option([], "Symbols that a trained model never splits.")


class BpeConfig(SubwordConfig):
    """Splits words by a file of subword-nmt's codes. `@@` ends each piece but a word's last."""

    def kind(self, side: Side) -> SubwordKind:
        return "bpe"


class OnmttokOptions(Section):
    """The arguments of `pyonmttok.Tokenizer`, apart from those for subwords."""

    mode: Literal["none", "conservative", "aggressive", "char", "space"] = option(
        "none", "How text is split into words, before any subword model."
    )
    lang: Text | None = option(None, "The language whose rules change letter case.")
    joiner: Text = option("￭", "Marks a split that was not at a space.")
    joiner_annotate: bool = option(False, "Write the joiner.")
    joiner_new: bool = option(False, "Make the joiner a token of its own.")
    support_prior_joiners: bool = option(False, "Respect joiners that the text already holds.")
    spacer_annotate: bool = option(False, "Mark the splits that were at a space, with ▁.")
    spacer_new: bool = option(False, "Make that mark a token of its own.")
    case_markup: bool = option(False, "Lowercase the text, and mark capitals with tokens.")
    soft_case_regions: bool = option(False, "Let a run of capitals span tokens that have no case.")
    no_substitution: bool = option(False, "Leave the tokenizer's special characters in the text.")
    with_separators: bool = option(False, "Keep spaces as tokens.")
    allow_isolated_marks: bool = option(False, "Let a combining mark stand without its base.")
    preserve_placeholders: bool = option(False, "Attach no joiner or spacer to a ｟placeholder｠.")
    preserve_segmented_tokens: bool = option(False, "Attach none where the `segment_` options split.")
    segment_case: bool = option(False, "Split where the letter case changes.")
    segment_numbers: bool = option(False, "Split numbers into digits.")
    segment_alphabet_change: bool = option(False, "Split where the script changes.")
    segment_alphabet: OneOrMore[Text] = option([], "Scripts whose every character is a token.")


class OnmtTokenizeConfig(SubwordConfig):
    """Splits text with OpenNMT's Tokenizer, and then by a subword model if there is one."""

    src_subword_type: SubwordKind = option("none", "The kind of `src_subword_model`.")
    tgt_subword_type: SubwordKind | None = option(None, "That of the target's. Unset: the source's.")
    src_onmttok_kwargs: OnmttokOptions = option(OnmttokOptions.model_construct(), "For the source.")
    tgt_onmttok_kwargs: OnmttokOptions | None = option(None, "For the target. Unset: the source's.")
    gpt2_pretok: bool = option(False, "First apply GPT-2's byte-level pre-tokenization.")
    mapped_tokens: list[Annotated[list[Text], Field(min_length=2, max_length=2)]] = option(
        [], "Pairs of a token that is never split, and a ｟placeholder｠ that also stands for it."
    )

    @field_validator("src_onmttok_kwargs", "tgt_onmttok_kwargs", mode="before")
    @classmethod
    def _from_python_text(cls, value: Any) -> Any:
        """OpenNMT's recipes quote these, as in "{'mode': 'aggressive'}"."""
        if isinstance(value, str):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return ast.literal_eval(value.strip())
        return value

    def kind(self, side: Side) -> SubwordKind:
        return (side == "tgt" and self.tgt_subword_type) or self.src_subword_type

    def arguments(self, side: Side) -> dict[str, Any]:
        kwargs = (side == "tgt" and self.tgt_onmttok_kwargs) or self.src_onmttok_kwargs
        return kwargs.model_dump(exclude_defaults=True) | {"mode": kwargs.mode}

    def rules(self, side: Side) -> tuple[Any, ...]:
        """The settings that decide how one side is tokenized, in a form that can be compared."""
        return self.kind(side), self.arguments(side), self.gpt2_pretok, self.mapped_tokens

    @property
    def splitting(self) -> dict[str, Any]:
        """The keys that decide a text's tokens, beside the subword models."""
        return self.model_dump(exclude={*MODEL_KEYS, *SAMPLING_KEYS}, exclude_defaults=True)


class CharactersConfig(Section):
    """Makes each character a token. It has no options."""


class HuggingFaceTokenizeConfig(Section):
    """Splits text with a Hugging Face tokenizer. With `train_from` it is that model's."""

    path: Text | None = option(None, "A tokenizer.json, or a folder that holds one.")
    huggingface_model: Text | None = option(None, "The hub name of a model whose tokenizer to use.")
    max_length: Positive | None = option(None, "Truncate each training example to this many tokens.")

    def conflicts(self) -> Iterator[Diagnostic]:
        if self.path and self.huggingface_model:
            yield Diagnostic("path", "cannot be combined with huggingface_model; keep one of the two")
