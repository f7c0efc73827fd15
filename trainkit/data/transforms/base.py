"""The base classes of built-in and plugin transforms."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar

from trainkit.config.sections.tokenizers import Side
from trainkit.config.sections.transform_options import TransformKeys, TransformOptions
from trainkit.config.sections.transforms import TransformsConfig
from trainkit.data.transforms.pair_lists import PairLists
from trainkit.tokenization.bpe import Merges
from trainkit.tokenization.hf import HFTokenizer
from trainkit.tokenization.sentencepiece import SubwordModel
from trainkit.tokenization.vocabulary import Vocabulary

Subwords: TypeAlias = Mapping[Side, SubwordModel | Merges]
Markers: TypeAlias = Mapping[Side, Sequence[str]]
"""Tokens that no tokenizer splits, by the side on which they may stand. The source may have them all."""

Form = TypeVar("Form", str, list[str])

Texts: TypeAlias = dict[Side, str]
Tokens: TypeAlias = dict[Side, list[str]]
"""An example by side. A language model's line, and a line to translate, have `src` alone."""


@dataclass(frozen=True)
class TransformContext:
    """What the built-in transforms are made from.

    `vocabularies` is empty while they are being built. `keys` are those of one corpus. `predicts` says that
    the text is a user's input, and no corpus that the model is trained or scored on.
    """

    options: TransformsConfig
    subwords: Subwords
    hf_tokenizer: HFTokenizer | None = None
    vocabularies: Mapping[Side, Vocabulary] = field(default_factory=dict)
    specials: frozenset[str] = frozenset()
    end_token: str = "</s>"
    translates: bool = True
    keys: TransformKeys | None = None
    pair_lists: PairLists = field(default_factory=dict)
    markers: Markers = field(default_factory=dict)
    predicts: bool = False

    @property
    def all_markers(self) -> list[str]:
        """The longest first, as a pattern needs them."""
        return sorted(self.markers.get("src", ()), key=len, reverse=True)

    def options_of(self, name: str) -> Any:
        return self.options.of(name, self.keys)

    def owner(self, side: Side) -> Side:
        """The side whose tokenizer, vocabulary and limits serve. A language model has only one."""
        return side if self.translates else "src"


class Transform(Generic[Form]):
    """The identity. Subclasses override what they change.

    Each process makes its own instance, and may see any examples in any order, so keep no state about them.
    """

    Options: ClassVar[type[TransformOptions]] = TransformOptions
    """The keys under `transforms_configs.<name>`."""
    is_random: ClassVar[bool] = False
    """If so, `apply` is called only in training, and gets a generator that is seeded for the example."""
    takes_text: ClassVar[bool]

    def __init__(self, options: Any) -> None:
        self.options = options

    def keeps(self, example: dict[Side, Form]) -> bool:
        """Whether a training example stays. Validation, prediction and running text keep all."""
        return True

    def apply(self, example: dict[Side, Form], random: Random) -> dict[Side, Form]:
        """Returns the same sides. Only with `is_random` may it draw, and then from `random` alone."""
        return example

    def restore(self, output: Form, side: Side) -> Form:
        """Undoes `apply` on the model's output. `side` is `src` if that continues a line."""
        return output

    @classmethod
    def overrides(cls, method: str) -> bool:
        return getattr(cls, method) is not getattr(Transform, method)

    @classmethod
    def acts_outside_training(cls) -> bool:
        return cls.overrides("restore") or (cls.overrides("apply") and not cls.is_random)


class TextTransform(Transform[str]):
    """Works on each side's text, so it comes before the tokenizer."""

    takes_text = True


class Annotator(TextTransform):
    """Adds to the source of some training examples, and outside training to every source."""

    is_random = True

    def annotate(self, example: Texts) -> Texts:
        """Takes the place of `apply` outside training. It must not look at the target."""
        raise NotImplementedError


class TokenTransform(Transform[list[str]]):
    """Works on each side's tokens or, before the tokenizer, on its words."""

    takes_text = False

    def added_tokens(self, side: Side) -> Iterable[str]:
        """Tokens that `apply` brings in, for which the vocabulary must keep a place."""
        return ()
