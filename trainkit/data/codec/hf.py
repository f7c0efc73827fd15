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
    """

    stop_ids: tuple[int, ...] = ()
    decoder_start_id: int | None = None
    today: date | None = None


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
        return self.tokenizer.languages if self.translates else {}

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
        return self.tokenizer.fingerprint, self.sizes, self.start_id, self.end_id

    def unwritable_ids(self) -> list[int]:
        return self.output_vocabulary.filler_ids()

    def framed_source(self, ids: list[int], language: str | None, limit: int) -> list[int]:
        opening = [self.languages[language]] if language and self.languages else []
        return [*[*opening, *ids][: limit - 1], self.end_id]

    def decode_output(
        self, ids: Sequence[int], pipeline: TransformPipeline, after: Sequence[int] = ()
    ) -> str:
        side: Side = "src" if self.continues_lines else "tgt"
        if pipeline.alters_tokens:
            ids = self.output_vocabulary.ids_of(
                pipeline.restore_tokens(self.output_vocabulary.tokens_of(ids), side)
            )
        return pipeline.restore_text(self.tokenizer.decode(ids, after[-_CONTEXT_TOKENS:]), side)


def _ids_of(tokenizer: HFTokenizer, tokens: Sequence[str]) -> list[int]:
    """The ids of texts that are each one token. A tokenizer may put a space token before that."""
    return sorted({tokenizer.encode(each)[-1] for each in tokens})
