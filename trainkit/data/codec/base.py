"""The codecs' interface, and the codec of a vocabulary that trainkit has built."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

from trainkit.config.sections.inference import InferenceConfig
from trainkit.config.sections.tokenizers import Side, SpecialTokens
from trainkit.config.sections.transform_options import AFFIX_KEYS, AMENDED, TransformKeys
from trainkit.config.sections.transforms import TransformsConfig, tokenizers_among
from trainkit.data.transforms.base import Markers, Subwords, TransformContext
from trainkit.data.transforms.pair_lists import PairLists
from trainkit.data.transforms.pipeline import TransformPipeline
from trainkit.errors import UserError
from trainkit.readers.words import NEWLINE
from trainkit.tokenization.sentencepiece import SubwordModel
from trainkit.tokenization.vocabulary import Vocabulary

if TYPE_CHECKING:
    from trainkit.tokenization.chat.format import ChatFormat


@dataclass(frozen=True)
class TextCodec(ABC):
    """Vocabularies and transforms by side. A language model has the `src` side alone.

    `transforms` is the list that prediction uses, under `keys`; a corpus brings its list and keys.
    `answers` says that a language model's input is a whole prompt, and not the start of a line.
    `affix_choices` has the values of each affix that distinguished its corpora, if none is the default.
    `pair_lists` and `markers` are those of all corpora, as a tokenizer must treat a marker alike in each.
    """

    vocabularies: Mapping[Side, Vocabulary]
    transforms: Sequence[str]
    options: TransformsConfig
    keys: TransformKeys = field(default_factory=TransformKeys, kw_only=True)
    answers: bool = field(default=False, kw_only=True)
    affix_choices: Mapping[str, list[str]] = field(default_factory=dict, kw_only=True)
    pair_lists: PairLists = field(default_factory=dict, kw_only=True)
    markers: Markers = field(default_factory=dict, kw_only=True)

    @property
    def tokenizer_name(self) -> str | None:
        return next(iter(tokenizers_among(self.transforms)), None)

    @property
    def continues_lines(self) -> bool:
        return not (self.translates or self.answers)

    @property
    def translates(self) -> bool:
        return "tgt" in self.vocabularies

    @property
    def output_side(self) -> Side:
        return "tgt" if self.translates else "src"

    @property
    def output_vocabulary(self) -> Vocabulary:
        return self.vocabularies[self.output_side]

    @property
    def sizes(self) -> tuple[int, int]:
        """The number of input tokens and of output tokens."""
        return len(self.vocabularies["src"]), len(self.output_vocabulary)

    @property
    @abstractmethod
    def start_id(self) -> int | None:
        """The decoder's first input. With None, it starts at the text's first token."""

    @property
    @abstractmethod
    def end_id(self) -> int:
        """The token that ends a text."""

    @property
    def end_ids(self) -> Sequence[int]:
        """All tokens that end an output, `end_id` first."""
        return [self.end_id]

    @property
    def languages(self) -> Mapping[str, int]:
        """The token of each language, if the model must be told which it reads and writes."""
        return {}

    @property
    def chat(self) -> "ChatFormat | None":
        return None

    @property
    @abstractmethod
    def context(self) -> TransformContext: ...

    @property
    def fingerprint(self) -> str:
        """A digest of all that gives an id its meaning."""
        return hashlib.sha256(ascii(self._identity()).encode()).hexdigest()[:16]

    @abstractmethod
    def _identity(self) -> tuple[object, ...]: ...

    @abstractmethod
    def unwritable_ids(self) -> list[int]:
        """The output ids that stand for no text."""

    def _source_marker_ids(self) -> list[int]:
        """In a shared vocabulary, a model could copy these to its output."""
        tokens = set(self.markers.get("src", ())) - set(self.markers.get("tgt", ()))
        return sorted(self.output_vocabulary[each] for each in tokens if each in self.output_vocabulary)

    def opening(self, language: str | None = None) -> list[int]:
        """The ids that the decoder is given before it writes."""
        start = [] if self.start_id is None else [self.start_id]
        return [*start, self.languages[language]] if language and self.languages else start

    def framed_source(self, ids: list[int], language: str | None, limit: int) -> list[int]:
        """What the encoder reads of a text's ids, in at most `limit` tokens."""
        return ids[:limit]

    def framed_target(self, ids: list[int], language: str | None) -> list[int]:
        """The decoder's first input, and then the labels of a text's ids."""
        return [*self.opening(language), *ids, self.end_id]

    def pipeline(
        self, transforms: Sequence[str] | None = None, keys: TransformKeys | None = None
    ) -> TransformPipeline:
        """The pipeline of a corpus's transforms, or else that of prediction."""
        context = replace(self.context, keys=keys, pair_lists=self.pair_lists, markers=self.markers)
        if transforms is None:
            return TransformPipeline(self.transforms, replace(context, keys=self.keys, predicts=True))
        return TransformPipeline(transforms, context)

    def check_affixes(self, choices: InferenceConfig) -> None:
        """The order of its corpora must not decide that every input is marked as back-translated, say."""
        for key, values in self.affix_choices.items():
            if getattr(choices, key) is None:
                fault = f"this model was trained with several values of {key}, and none is its default"
                raise UserError(
                    f"{fault}; choose {' or '.join(map(repr, values))} with --{key.replace('_', '-')}"
                )

    @property
    def takes_any_affix(self) -> bool:
        """Whether it may know affixes that trainkit did not train, such as T5's tasks or Marian's tags."""
        return False

    def settled(self, choices: InferenceConfig) -> Self:
        """A copy whose options include `keys`, and over them the affixes among `choices`."""
        options = {name: self.options.of(name, self.keys) for name in AMENDED if name in self.transforms}
        transforms = self.transforms
        for key, affix in choices.model_dump(include=set(AFFIX_KEYS), exclude_none=True).items():
            if (name := key[len("src_") :]) not in options:
                if not self.takes_any_affix:
                    fault = f"this model does not predict with the {name} transform"
                    raise UserError(f"{key}: {fault}; leave it out")
                options[name], transforms = AMENDED[name](), [name, *transforms]
            options[name] = options[name].model_copy(update={key: affix})
        return replace(
            self, transforms=transforms, options=self.options.model_copy(update=options), keys=TransformKeys()
        )

    def encode_input(self, line: str, pipeline: TransformPipeline) -> list[int]:
        return self.vocabularies["src"].ids_of(pipeline.apply({"src": line}).tokens["src"])

    @property
    def separates_texts(self) -> bool:
        """Whether the tokens of two texts, end to end, still show where the first one ends."""
        return False

    def unreadable(self, text: str, side: Side) -> list[str]:
        """The characters of `text` that the tokenizer can only spell as its unknown token."""
        # The other tokenizers spell a character otherwise within a word than alone.
        if self.tokenizer_name not in ("sentencepiece", "characters", "huggingface_tokenize"):
            return []
        owner: Side = side if self.translates else "src"
        vocabulary, is_unknown = self.vocabularies[owner], self._is_unknown[owner]
        characters = set("".join(self._tokenizer_only.without_markers(text)).replace(NEWLINE, ""))
        for each in characters.difference(is_unknown):
            is_unknown[each] = vocabulary.unknown_id in vocabulary.ids_of(
                self._tokenizer_only.split(each, owner)
            )
        lacking = sorted(filter(is_unknown.get, characters))
        # A vocabulary of whole words lacks most single characters, and reads the text all the same.
        tokens = self._tokenizer_only.split(text, owner) if lacking else []
        return lacking if vocabulary.unknown_id in vocabulary.ids_of(tokens) else []

    @cached_property
    def _is_unknown(self) -> dict[Side, dict[str, bool]]:
        """`unreadable`'s cache, by side and character."""
        return {side: {} for side in self.vocabularies}

    @cached_property
    def _tokenizer_only(self) -> TransformPipeline:
        return self.pipeline().only()

    def forced_ids(self, pipeline: TransformPipeline) -> list[int]:
        """The target's prefix. A model is given it, as nothing else may show which one is meant."""
        if self.continues_lines:
            return []
        return self.output_vocabulary.ids_of(pipeline.only("prefix").apply({"tgt": ""}).tokens["tgt"])

    def decode_output(
        self, ids: Sequence[int], pipeline: TransformPipeline, after: Sequence[int] = ()
    ) -> str:
        """The text of `ids`, as one line. `after` are the ids of the text that it continues."""
        return pipeline.restore(
            self.output_vocabulary.tokens_of(ids), "src" if self.continues_lines else "tgt"
        )

    def cleaned_up(self, prediction: str) -> str:
        """With any spacing that the tokenizer's config asks for."""
        return prediction


@dataclass(frozen=True)
class NativeCodec(TextCodec):
    """Words, characters or subwords, looked up in a vocabulary that trainkit has built."""

    subwords: Subwords
    specials: SpecialTokens

    @property
    def start_id(self) -> int | None:
        if self.specials.decoder_start_token == "":
            return None
        return self.output_vocabulary[self.specials.start_token]

    @property
    def end_id(self) -> int:
        return self.output_vocabulary[self.specials.eos_token]

    @property
    def context(self) -> TransformContext:
        specials = self.specials
        named = frozenset(specials.special_tokens())
        return TransformContext(
            self.options, self.subwords, None, self.vocabularies, named, specials.eos_token, self.translates
        )

    @property
    def separates_texts(self) -> bool:
        model = self.subwords.get("src")
        return self.tokenizer_name != "characters" and not (
            isinstance(model, SubwordModel) and not model.marks_starts
        )

    def _identity(self) -> tuple[object, ...]:
        tokens = [each.tokens for each in self.vocabularies.values()]
        subwords = [each.serialized for each in self.subwords.values()]
        # Words and characters can share a vocabulary file, so the tokens alone do not distinguish them.
        splitting: list[object] = [name for name in ("characters", "bpe") if name in self.transforms]
        if "onmt_tokenize" in self.transforms:
            splitting.append(self.options.of("onmt_tokenize").splitting)
        return tokens, subwords, self.start_id, self.end_id, self.specials.unk_token, *splitting

    def unwritable_ids(self) -> list[int]:
        vocabulary, specials = self.output_vocabulary, self.specials
        silent = set(specials.special_tokens()) - {specials.eos_token, specials.unk_token}
        return sorted({*vocabulary.ids_of(silent), *vocabulary.filler_ids(), *self._source_marker_ids()})
