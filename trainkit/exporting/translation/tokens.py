"""One table of tokens for a model with two vocabularies, as transformers has one tokenizer for both sides."""

from collections.abc import Iterable
from dataclasses import dataclass

from trainkit.data.codec.base import TextCodec


@dataclass(frozen=True)
class TokenTable:
    """The export's tokens by id, with each one's row in the model's source and target embeddings.

    A token that a side lacks has the row of that side's unknown token, and `not_in_target` lists the ids that
    the model must then never write. `target_ids` has the export's id for each of the model's target ids.
    """

    tokens: list[str]
    source_rows: list[int]
    target_rows: list[int]
    not_in_target: list[int]
    target_ids: list[int]

    @classmethod
    def of(cls, codec: TextCodec, pieces: Iterable[str]) -> "TokenTable":
        """Source ids stay as they are. `pieces` are what the tokenizer can make of a source."""
        source, target = codec.vocabularies["src"], codec.vocabularies["tgt"]
        tokens = list(dict.fromkeys([*source.tokens, *target.tokens, *pieces]))
        ids = {token: index for index, token in enumerate(tokens)}
        absent = [index for token, index in ids.items() if token not in target]
        target_ids = [ids[token] for token in target.tokens]
        return cls(tokens, source.ids_of(tokens), target.ids_of(tokens), absent, target_ids)

    @classmethod
    def unchanged(cls, codec: TextCodec) -> "TokenTable":
        ids = list(range(codec.sizes[0]))
        return cls(codec.output_vocabulary.tokens, ids, ids, [], ids)
