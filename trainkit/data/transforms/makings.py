"""What the built-in transforms are made from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from trainkit.config.data import Side, TransformsConfig
from trainkit.config.transform_options import TransformKeys
from trainkit.text.merges import Merges
from trainkit.text.published import HFTokenizer
from trainkit.text.subwords import SubwordModel
from trainkit.text.vocabulary import Vocabulary

Subwords: TypeAlias = Mapping[Side, SubwordModel | Merges]


@dataclass(frozen=True)
class TransformContext:
    """`vocabularies` is empty while they are being built. `keys` are those of one corpus."""

    options: TransformsConfig
    subwords: Subwords
    published: HFTokenizer | None = None
    vocabularies: Mapping[Side, Vocabulary] = field(default_factory=dict)
    specials: frozenset[str] = frozenset()
    end_token: str = "</s>"
    translates: bool = True
    keys: TransformKeys | None = None

    def options_of(self, name: str) -> Any:
        return self.options.of(name, self.keys)

    def owner(self, side: Side) -> Side:
        """The side whose tokenizer, vocabulary and limits serve. A language model has only one."""
        return side if self.translates else "src"
