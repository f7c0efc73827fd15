"""The codec of a model whose tokenizer is a Hugging Face one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property

from trainkit.config.sections.tokenizers import Side
from trainkit.config.sections.transforms import TransformsConfig
from trainkit.data.codec.base import TextCodec
from trainkit.data.transforms.base import TransformContext
from trainkit.data.transforms.pipeline import TransformPipeline
from trainkit.errors import UserError
from trainkit.tokenization.chat.format import ChatFormat
from trainkit.tokenization.hf import HFTokenizer
from trainkit.tokenization.vocabulary import Vocabulary, filler

# Enough of a prompt for a decoder to see that its continuation is not a text's start.
_CONTEXT_TOKENS = 8


@dataclass(frozen=True)
class Framing:
    """The settings that a Hugging Face model adds to its tokenizer.

    stop_ids: the end tokens of its generation settings. decoder_start_id: that of a translation model.
    today: the date that its chat template sees. None is the real one.
    follows_tokenizer: sources and labels have the special tokens that transformers' tokenizer adds. Without
        it they have M2M100's, as has every translation model that trainkit trains from scratch.
    """

    stop_ids: tuple[int, ...] = ()
    decoder_start_id: int | None = None
    today: date | None = None
    follows_tokenizer: bool = False

    @classmethod
    def published(
        cls, model_type: str, tokenizer: HFTokenizer, stop_ids: tuple[int, ...], decoder_start_id: int | None
    ) -> "Framing":
        """That of a Hugging Face encoder-decoder."""
        if model_type == "m2m_100":
            return cls(stop_ids, decoder_start_id)
        if tokenizer.hides_languages:
            raise UserError(
                f"the tokenizer of this {model_type} model marks languages in a way that trainkit does not"
                " implement; use an M2M100, NLLB, mBART or Marian model"
            )
        if model_type == "mbart":  # It is trained from its labels' last token, whatever its config says.
            decoder_start_id = [tokenizer.eos_id, *tokenizer.frame(None)[1]][-1]
        return cls(stop_ids, decoder_start_id, follows_tokenizer=True)


@dataclass(frozen=True)
class HFCodec(TextCodec):
    tokenizer: HFTokenizer
    framing: Framing

    @classmethod
    def of(cls, tokenizer: HFTokenizer, rows: int, framing: Framing, *, translates: bool) -> "HFCodec":
        """A codec for an embedding of `rows` rows, which is often more than the tokenizer has tokens."""
        tokens = [*tokenizer.tokens[:rows], *[None] * (rows - len(tokenizer.tokens))]
        named = [filler(index) if token is None else token for index, token in enumerate(tokens)]
        # GPT-2's unknown token is its end token: such a tokenizer has a token for every byte.
        is_used = tokenizer.unk_id not in (None, tokenizer.eos_id, tokenizer.bos_id, tokenizer.pad_id)
        # transformers may add a family's default unknown token, for which the model has no row.
        is_used = is_used and (tokenizer.unk_id or 0) < rows
        vocabulary = Vocabulary(named, named[tokenizer.unk_id or 0] if is_used else None)
        sides: tuple[Side, ...] = ("src", "tgt") if translates else ("src",)
        return cls(
            dict.fromkeys(sides, vocabulary), ["huggingface_tokenize"], TransformsConfig(), tokenizer, framing
        )

    def amended(self, added: Sequence[str], template: str | None, today: date | None) -> "HFCodec":
        """A copy with the `added` tokens, for which the vocabulary grows if it must, and `template`."""
        tokenizer = self.tokenizer.with_tokens(added)
        if template != tokenizer.chat_template:
            tokenizer = tokenizer.with_template(template)
        rows = max([self.sizes[0], *(each + 1 for each in _ids_of(tokenizer, added))])
        framing = replace(self.framing, today=today or self.framing.today)
        vocabularies = self.of(tokenizer, rows, framing, translates=self.translates).vocabularies
        return replace(self, vocabularies=vocabularies, tokenizer=tokenizer, framing=framing)

    def added_ids(self, tokens: Sequence[str]) -> list[int]:
        return _ids_of(self.tokenizer, tokens)

    @property
    def start_id(self) -> int | None:
        if not self.translates:
            return self.tokenizer.start_id
        return self.end_id if self.framing.decoder_start_id is None else self.framing.decoder_start_id

    @property
    def end_id(self) -> int:
        return self.tokenizer.eos_id

    @property
    def end_ids(self) -> Sequence[int]:
        turn_ends = self.chat.end_ids if self.chat else []
        return list(dict.fromkeys([self.end_id, *self.framing.stop_ids, *turn_ends]))

    @property
    def languages(self) -> Mapping[str, int]:
        has_effect = self.translates and (self.framing.follows_tokenizer or not self.tokenizer.is_mbart)
        return self.tokenizer.languages if has_effect else {}

    @property
    def takes_any_affix(self) -> bool:
        return self.framing.follows_tokenizer

    @property
    def starts_with_language(self) -> bool:
        """Whether the decoder's first input is the target's language, as in mBART cc25."""
        return self.framing.follows_tokenizer and self.tokenizer.ends_with_language

    @cached_property
    def chat(self) -> ChatFormat | None:
        if self.translates or self.tokenizer.chat_template is None:
            return None
        return ChatFormat(self.tokenizer, self.framing.today or date.today())

    @property
    def context(self) -> TransformContext:
        tokenizer, vocabulary = self.tokenizer, self.output_vocabulary
        named = frozenset(
            vocabulary.tokens_of(each for each in tokenizer.special_ids if each < len(vocabulary))
        )
        return TransformContext(
            self.options, {}, tokenizer, self.vocabularies, named, translates=self.translates
        )

    def _identity(self) -> tuple[object, ...]:
        frame = [self._frame(None), self.starts_with_language] if self.framing.follows_tokenizer else []
        return self.tokenizer.fingerprint, self.sizes, self.start_id, self.end_id, *frame

    def unwritable_ids(self) -> list[int]:
        return sorted([*self.output_vocabulary.filler_ids(), *self._source_marker_ids()])

    def _frame(self, language: str | None) -> tuple[list[int], list[int]]:
        """The ids before a translation model's text, and after it."""
        if self.framing.follows_tokenizer:
            return self.tokenizer.frame(language)
        return [self.languages[language]] if language and self.languages else [], [self.end_id]

    def opening(self, language: str | None = None) -> list[int]:
        return (
            [self.languages[language]]
            if language and self.starts_with_language
            else super().opening(language)
        )

    def framed_source(self, ids: list[int], language: str | None, limit: int) -> list[int]:
        before, after = self._frame(language)
        return [*[*before, *ids][: limit - len(after)], *after]

    def framed_target(self, ids: list[int], language: str | None) -> list[int]:
        before, after = self._frame(language)
        if not self.framing.follows_tokenizer or not after:
            # A tokenizer that ends no text is a language model's, whose start token the decoder has already.
            return super().framed_target(ids, language)
        return [self.opening(language)[0], *before, *ids, *after]

    def forced_ids(self, pipeline: TransformPipeline) -> list[int]:
        # A model writes BART's `<s>` itself, as in transformers, unless a prefix has to follow it.
        prefix = super().forced_ids(pipeline)
        before, after = self._frame(None)
        return [*before, *prefix] if prefix and after else prefix

    @cached_property
    def _frame_ids(self) -> set[int | None]:
        """The tokens that are no part of an output's text."""
        before, after = self._frame(None)
        ids = {*before, *after, *self.languages.values(), self.tokenizer.pad_id}
        return ids if self.framing.follows_tokenizer else set()

    def decode_output(
        self, ids: Sequence[int], pipeline: TransformPipeline, after: Sequence[int] = ()
    ) -> str:
        side: Side = "src" if self.continues_lines else "tgt"
        ids = [each for each in ids if each not in self._frame_ids]
        if pipeline.alters_tokens:
            ids = self.output_vocabulary.ids_of(
                pipeline.restore_tokens(self.output_vocabulary.tokens_of(ids), side)
            )
        return pipeline.restore_text(self.tokenizer.decode(ids, after[-_CONTEXT_TOKENS:]), side)

    def cleaned_up(self, prediction: str) -> str:
        return self.tokenizer.cleaned_up(prediction)


def _ids_of(tokenizer: HFTokenizer, tokens: Sequence[str]) -> list[int]:
    """The ids of texts that are each one token. A tokenizer may put a space token before that."""
    return sorted({tokenizer.encode(each)[-1] for each in tokens})
