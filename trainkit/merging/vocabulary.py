"""The output's tokens, and each input's embeddings and head with their rows in that order."""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from trainkit.config.merge import MergeRequest, TokenizerConfig
from trainkit.errors import UserError
from trainkit.merging.inputs import Inputs
from trainkit.merging.side_files import Tokens
from trainkit.merging.sources import Source

logger = logging.getLogger(__name__)

_MISSING = -1
_ALIGN_HINT = "to align the rows by token, pass --tokenizer union, or set `tokenizer: {source: union}`"


@dataclass(frozen=True)
class _RowOverride:
    """A token's row, taken from another model or token. With no `source`, it is zeros."""

    source: Source | None
    row: int
    force: bool


@dataclass(frozen=True)
class MergedVocabulary:
    """The output's vocabulary.

    `tokens` has an entry for each row, starting with those of the `donor`, whose tokenizer the output gets.
    Unless `by_token`, no row moves, and padding rows are merged too. `overrides` are by side and row.
    """

    donor: Source
    tokens: Mapping[str, Tokens]
    by_token: bool
    overrides: Mapping[str, Mapping[int, _RowOverride]]

    @cached_property
    def added(self) -> dict[int, str]:
        """The tokens that the donor's tokenizer lacks, by id."""
        known = len(self.donor.tokenizer.tokens["src"])
        return {index: each for index, each in enumerate(self.tokens["src"]) if each and index >= known}

    def pieces(self, sources: Iterable[Source], named: Collection[str]) -> set[str]:
        """The `added` tokens that are ordinary subwords in their tokenizers, and not added tokens."""
        return set(self.added.values()).difference(named, *(each.tokenizer.added_tokens for each in sources))

    def ids_in(self, source: Source, side: str) -> Tensor:
        """For each row of the output, the source's row."""
        side_tokens, rows, wanted = source.tokenizer.tokens[side], source.rows(side), self.tokens[side]
        if self.by_token:
            rows_by_token = {
                token: position for position, token in enumerate(side_tokens[:rows]) if token is not None
            }
            padding = {at for at in range(rows) if at >= len(side_tokens) or side_tokens[at] is None}
            ids = (
                rows_by_token.get(token) if token else at if at in padding else None
                for at, token in enumerate(wanted)
            )
            return torch.tensor([_MISSING if each is None else each for each in ids])
        side_tokens = [*side_tokens, *[None] * rows] if side_tokens else wanted
        return torch.tensor(
            [at if at < rows and side_tokens[at] == each else _MISSING for at, each in enumerate(wanted)]
        )

    def aligned(
        self, name: str, side: str, embeddings: Sequence[tuple[Source, Tensor]], base: Source | None
    ) -> list[Tensor]:
        """Reorders each model's rows to the output's.

        A model that lacks a token gets the base's row, or else the mean of those that have it.
        """
        ids = torch.stack([self.ids_in(source, side) for source, _ in embeddings])
        overrides = self.overrides.get(side, {})
        if not overrides and all(
            rows.equal(torch.arange(len(each))) for rows, (_, each) in zip(ids, embeddings, strict=True)
        ):
            return [embedding for _, embedding in embeddings]
        results = [
            embedding[rows.clamp(min=0)].float() for rows, (_, embedding) in zip(ids, embeddings, strict=True)
        ]
        has = ids != _MISSING
        providers = has.clone()
        for position, (each, _) in enumerate(embeddings):
            if each is base:
                providers &= ~has[position]
                providers[position] = has[position]
        _fill(results, has, providers)
        for row, override in overrides.items():
            source = override.source
            values = source.read(source.stored_name(name))[override.row] if source else 0
            for result, present in zip(results, has, strict=True):
                if override.force or not present[row]:
                    result[row] = values
        return results


def _fill(embeddings: list[Tensor], has: Tensor, providers: Tensor) -> None:
    """Fills in the missing rows in place. A row that no model has becomes each one's mean row.

    embeddings: [rows, ...] each. has, providers: [models, rows].
    """
    gaps = (~has.all(0) & has.any(0)).nonzero().flatten()
    shares = providers[:, gaps] / providers[:, gaps].sum(0)
    shape = (-1, *[1] * (embeddings[0].ndim - 1))
    filled = sum(
        embedding[gaps] * share.view(shape) for embedding, share in zip(embeddings, shares, strict=True)
    )
    for embedding, present in zip(embeddings, has, strict=True):
        embedding[gaps] = torch.where(present[gaps].view(shape), embedding[gaps], filled)
        if not has.any(0).all():
            embedding[~has.any(0)] = embedding[has.any(0)].mean(0, dtype=torch.float64).float()


def merged_vocabulary(
    request: MergeRequest, inputs: Inputs, merged: Sequence[Source], first: Source
) -> MergedVocabulary:
    """Builds the output's vocabulary. `first` is the model whose config the output takes."""
    sources = list(dict.fromkeys([first, *merged]))
    if (config := request.recipe.tokens) is None:
        return _unaligned_vocabulary(sources)
    if config.source == "base" and inputs.base is None:
        raise request.fault(
            ("tokenizer",), "the tokenizer is to be the base's, but there is no base; name one"
        )
    donor = inputs.named.get(config.source, first)
    for each in (donor, *sources):
        if not each.tokenizer.tokens["src"] or not each.vocab_tensors:
            problem = f"{each.label} has no tokenizer or no embeddings that trainkit can find"
            raise request.fault(("tokenizer",), f"{problem}, so its rows cannot be aligned")
    tokens = {side: _tokens(side, donor, sources, config) for side in donor.tokenizer.tokens}
    overrides = {side: _overrides(request, inputs, side, side_tokens) for side, side_tokens in tokens.items()}
    vocabulary = MergedVocabulary(donor, tokens, True, overrides)
    if vocabulary.added and not donor.tokenizer.can_grow:
        raise UserError(
            f"tokens can be added only to a tokenizer.json, which {donor.label} lacks; name a source"
        )
    if not donor.tokenizer.takes_pieces and (pieces := vocabulary.pieces(sources, config.tokens)):
        problem = f"{len(pieces):,} piece(s) of another vocabulary, such as {min(pieces)!r}, would change how"
        raise UserError(f"{problem} {donor.label} splits text; name one model as the tokenizer's source")
    known = {
        token for each in sources for side_tokens in each.tokenizer.tokens.values() for token in side_tokens
    }
    if unknown := [
        each for each in tokens["src"] if each and each not in known and each not in config.tokens
    ]:
        logger.warning(
            "No merged model has %d token(s), such as %r; they get the mean row", len(unknown), unknown[0]
        )
    return vocabulary


def _tokens(side: str, donor: Source, sources: Sequence[Source], config: TokenizerConfig) -> Tokens:
    tokens = list(donor.tokenizer.tokens[side])
    others = sources if config.source == "union" else []
    offered = [token for each in others for token in each.tokenizer.tokens[side][: each.rows(side)]]
    known = {None, *tokens}
    tokens += [each for each in dict.fromkeys([*offered, *config.tokens]) if each not in known]
    if not config.pad_to_multiple_of:  # Padding rows keep the embedding at a size that suits kernels.
        tokens += [None] * (donor.rows(side) - len(tokens))
    return tokens + [None] * (-len(tokens) % (config.pad_to_multiple_of or 1))


def _overrides(request: MergeRequest, inputs: Inputs, side: str, tokens: Tokens) -> dict[int, _RowOverride]:
    overrides = {}
    for token, rule in request.recipe.tokenizer.tokens.items() if request.recipe.tokenizer else ():
        source, row = inputs.named[rule.source.model] if rule.source.model else None, rule.source.token_id
        if source:
            side_tokens, wanted = source.tokenizer.tokens.get(side, []), rule.source.token or token
            row = side_tokens.index(wanted) if row is None and wanted in side_tokens else row
            if row is None or row >= source.rows(side):
                what = repr(wanted) if rule.source.token_id is None else f"with the id {row}"
                path = ("tokenizer", "tokens", token, "source")
                raise request.fault(path, f"{source.label} has no token {what}")
        overrides[tokens.index(token)] = _RowOverride(source, row or 0, rule.force)
    return overrides


def _unaligned_vocabulary(sources: Sequence[Source]) -> MergedVocabulary:
    """The vocabulary when no row moves: one tokenizer must hold all the others' tokens under the same ids."""
    donor = max(
        sources,
        key=lambda each: sum(bool(t) for side_tokens in each.tokenizer.tokens.values() for t in side_tokens),
    )
    tokens = {}
    for side, known in donor.tokenizer.tokens.items():
        rows = max(each.rows(side) for each in sources)
        tokens[side] = [*known, *[None] * rows][:rows]
        for each in sources:
            check_same_ids(each, donor, side, _ALIGN_HINT)
    return MergedVocabulary(donor, tokens, False, {})


def check_same_ids(source: Source, donor: Source, side: str, hint: str) -> None:
    side_tokens, known = source.tokenizer.tokens[side], donor.tokenizer.tokens[side]
    if not side_tokens and source.rows(side) != donor.rows(side):
        sizes = (
            f"{source.label} has {source.rows(side):,} embedding rows, and {donor.label} {donor.rows(side):,}"
        )
        raise UserError(f"{sizes}; put a tokenizer beside each model, so that the rows can be aligned")
    if known and not side_tokens:
        logger.warning(
            "%s has no tokenizer, so its ids are taken to be those of %s", source.label, donor.label
        )
    for index, token in enumerate(side_tokens):
        if token is not None and known[index : index + 1] != [token]:
            there = f"is {known.index(token)} in" if token in known else "is not in"
            problem = f"the token {token!r} has the id {index} in {source.label}, but {there} {donor.label}"
            raise UserError(f"{problem}; {hint}")
