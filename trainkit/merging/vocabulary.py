"""The output's tokens, and each input's embeddings and head with their rows in that order."""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from trainkit.config.merge import MergeRequest, TokenizerConfig
from trainkit.errors import UserError
from trainkit.merging.sources.base import Source, Tokens
from trainkit.merging.sources.inputs import Inputs

logger = logging.getLogger(__name__)

_LACKING = -1
_ALIGN = "to align the rows by token, pass --tokenizer union, or set `tokenizer: {source: union}`"


@dataclass(frozen=True)
class _Loan:
    """A token's row from elsewhere. With no `source`, it is zeros."""

    source: Source | None
    row: int
    force: bool


@dataclass(frozen=True)
class MergedVocabulary:
    """`tokens` has an entry for each row. They begin with the `donor`'s, whose tokenizer the output gets.

    Unless `by_token`, no row moves, and spare rows are merged too. `loans` are by side and row.
    """

    donor: Source
    tokens: Mapping[str, Tokens]
    by_token: bool
    loans: Mapping[str, Mapping[int, _Loan]]

    @cached_property
    def added(self) -> dict[int, str]:
        """The tokens that the donor's tokenizer lacks, by id."""
        known = len(self.donor.language.tokens["src"])
        return {index: each for index, each in enumerate(self.tokens["src"]) if each and index >= known}

    def pieces(self, sources: Iterable[Source], named: Collection[str]) -> set[str]:
        """Those of `added` that their own tokenizers do not match whole in text."""
        return set(self.added.values()).difference(named, *(each.language.whole for each in sources))

    def ids_in(self, source: Source, side: str) -> Tensor:
        """For each row of the output, the source's own."""
        own, rows, wanted = source.language.tokens[side], source.rows(side), self.tokens[side]
        if self.by_token:
            places = {token: place for place, token in enumerate(own[:rows]) if token is not None}
            spare = {at for at in range(rows) if at >= len(own) or own[at] is None}
            ids = (
                places.get(token) if token else at if at in spare else None for at, token in enumerate(wanted)
            )
            return torch.tensor([_LACKING if each is None else each for each in ids])
        own = [*own, *[None] * rows] if own else wanted
        return torch.tensor(
            [at if at < rows and own[at] == each else _LACKING for at, each in enumerate(wanted)]
        )

    def aligned(
        self, name: str, side: str, tables: Sequence[tuple[Source, Tensor]], base: Source | None
    ) -> list[Tensor]:
        """A model that lacks a token gets the base's row, or else the mean of those that have it."""
        ids = torch.stack([self.ids_in(source, side) for source, _ in tables])
        loans = self.loans.get(side, {})
        if not loans and all(
            own.equal(torch.arange(len(each))) for own, (_, each) in zip(ids, tables, strict=True)
        ):
            return [table for _, table in tables]
        results = [table[own.clamp(min=0)].float() for own, (_, table) in zip(ids, tables, strict=True)]
        has = ids != _LACKING
        lenders = has.clone()
        for place, (source, _) in enumerate(tables):
            if source is base:
                lenders &= ~has[place]
                lenders[place] = has[place]
        _fill(results, has, lenders)
        for row, loan in loans.items():
            values = loan.source.read(loan.source.stored_name(name))[loan.row] if loan.source else 0
            for result, owned in zip(results, has, strict=True):
                if loan.force or not owned[row]:
                    result[row] = values
        return results


def _fill(tables: list[Tensor], has: Tensor, lenders: Tensor) -> None:
    """tables: [rows, ...] each. has, lenders: [models, rows]. A row that none has is each one's mean row."""
    gaps = (~has.all(0) & has.any(0)).nonzero().flatten()
    shares = lenders[:, gaps] / lenders[:, gaps].sum(0)
    shape = (-1, *[1] * (tables[0].ndim - 1))
    lent = sum(table[gaps] * own.view(shape) for table, own in zip(tables, shares, strict=True))
    for table, owned in zip(tables, has, strict=True):
        table[gaps] = torch.where(owned[gaps].view(shape), table[gaps], lent)
        if not has.any(0).all():
            table[~has.any(0)] = table[has.any(0)].mean(0, dtype=torch.float64).float()


def merged_vocabulary(
    request: MergeRequest, inputs: Inputs, merged: Sequence[Source], first: Source
) -> MergedVocabulary:
    """`first` is the model whose config the output takes."""
    sources = list(dict.fromkeys([first, *merged]))
    if (config := request.recipe.tokens) is None:
        return _by_place(sources)
    if config.source == "base" and inputs.base is None:
        raise request.fault(
            ("tokenizer",), "the tokenizer is to be the base's, but there is no base; name one"
        )
    donor = inputs.named.get(config.source, first)
    for each in (donor, *sources):
        if not each.language.tokens["src"] or not each.tables:
            fault = f"{each.label} has no tokenizer or no embeddings that trainkit can find"
            raise request.fault(("tokenizer",), f"{fault}, so its rows cannot be aligned")
    tokens = {side: _tokens(side, donor, sources, config) for side in donor.language.tokens}
    loans = {side: _loans(request, inputs, side, own) for side, own in tokens.items()}
    vocabulary = MergedVocabulary(donor, tokens, True, loans)
    if vocabulary.added and not donor.language.can_grow:
        raise UserError(
            f"tokens can be added only to a tokenizer.json, which {donor.label} lacks; name a source"
        )
    if not donor.language.takes_pieces and (pieces := vocabulary.pieces(sources, config.tokens)):
        fault = f"{len(pieces):,} piece(s) of another vocabulary, such as {min(pieces)!r}, would change how"
        raise UserError(f"{fault} {donor.label} splits text; name one model as the tokenizer's source")
    known = {token for each in sources for own in each.language.tokens.values() for token in own}
    if strangers := [
        each for each in tokens["src"] if each and each not in known and each not in config.tokens
    ]:
        logger.warning(
            "No merged model has %d token(s), such as %r; they get the mean row", len(strangers), strangers[0]
        )
    return vocabulary


def _tokens(side: str, donor: Source, sources: Sequence[Source], config: TokenizerConfig) -> Tokens:
    tokens = list(donor.language.tokens[side])
    others = sources if config.source == "union" else []
    offered = [token for each in others for token in each.language.tokens[side][: each.rows(side)]]
    known = {None, *tokens}
    tokens += [each for each in dict.fromkeys([*offered, *config.tokens]) if each not in known]
    if not config.pad_to_multiple_of:  # Spare rows keep a table's size one that kernels like.
        tokens += [None] * (donor.rows(side) - len(tokens))
    return tokens + [None] * (-len(tokens) % (config.pad_to_multiple_of or 1))


def _loans(request: MergeRequest, inputs: Inputs, side: str, tokens: Tokens) -> dict[int, _Loan]:
    loans = {}
    for token, rule in request.recipe.tokenizer.tokens.items() if request.recipe.tokenizer else ():
        source, row = inputs.named[rule.source.model] if rule.source.model else None, rule.source.token_id
        if source:
            own, wanted = source.language.tokens.get(side, []), rule.source.token or token
            row = own.index(wanted) if row is None and wanted in own else row
            if row is None or row >= source.rows(side):
                what = repr(wanted) if rule.source.token_id is None else f"with the id {row}"
                path = ("tokenizer", "tokens", token, "source")
                raise request.fault(path, f"{source.label} has no token {what}")
        loans[tokens.index(token)] = _Loan(source, row or 0, rule.force)
    return loans


def _by_place(sources: Sequence[Source]) -> MergedVocabulary:
    """One tokenizer must hold all the others' tokens under their ids. Tokens that it adds are kept."""
    donor = max(sources, key=lambda each: sum(bool(t) for own in each.language.tokens.values() for t in own))
    tokens = {}
    for side, known in donor.language.tokens.items():
        rows = max(each.rows(side) for each in sources)
        tokens[side] = [*known, *[None] * rows][:rows]
        for each in sources:
            check_same_ids(each, donor, side, _ALIGN)
    return MergedVocabulary(donor, tokens, False, {})


def check_same_ids(source: Source, donor: Source, side: str, hint: str) -> None:
    own, known = source.language.tokens[side], donor.language.tokens[side]
    if not own and source.rows(side) != donor.rows(side):
        sizes = (
            f"{source.label} has {source.rows(side):,} rows of tokens, and {donor.label} {donor.rows(side):,}"
        )
        raise UserError(f"{sizes}; put a tokenizer beside each model, so that the rows can be aligned")
    if known and not own:
        logger.warning(
            "%s has no tokenizer, so its ids are taken to be those of %s", source.label, donor.label
        )
    for index, token in enumerate(own):
        if token is not None and known[index : index + 1] != [token]:
            there = f"is {known.index(token)} in" if token in known else "is not in"
            fault = f"the token {token!r} has the id {index} in {source.label}, but {there} {donor.label}"
            raise UserError(f"{fault}; {hint}")
