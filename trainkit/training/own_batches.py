"""Checks batches that a caller has made, and makes a step of them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from trainkit.errors import UserError
from trainkit.records import IGNORED, Batch, Integers, Step
from trainkit.training.preparation import ResolvedRun


def step_from_batches(batches: Sequence[Batch], place: Step, resolved: ResolvedRun) -> Step:
    """`place` gives the step's number and its position in the data. All ranks call it."""
    # A refusal reaches every rank, so that a caller who catches it stays in step with the rest.
    for rank, fault in enumerate(resolved.world.control.gather(_fault_among(batches, resolved))):
        if fault:
            raise UserError(f"rank {rank}: {fault}" if resolved.world.size > 1 else fault)
    data_rank, scores = resolved.data_rank, [each.scores for each in batches if each.scores is not None]
    counts = (
        len(batches),
        sum(each.supervised_tokens for each in batches),
        sum(each.rows for each in batches),
        sum(int(np.count_nonzero(~np.isnan(each))) for each in scores),
    )
    # Ranks that split a micro-batch share a seat, and it counts once.
    by_data_rank: dict[int, list[int]] = {}
    for number, *own in resolved.world.control.gather([data_rank.rank, *counts]):
        if by_data_rank.setdefault(number, own) != own:
            raise UserError("ranks that split a model or a sequence must be given the same batches")
    if len({own[0] for own in by_data_rank.values()}) > 1:
        raise UserError("all ranks must be given equally many batches")
    total, tokens, rows, scored = map(sum, zip(*by_data_rank.values(), strict=True))
    if not tokens:
        raise UserError("a step needs at least one token that carries a loss")
    indices = range(data_rank.rank, total, data_rank.size)
    return replace(place, batches=list(batches), indices=indices, tokens=tokens, rows=rows, scored=scored)


def _fault_among(batches: Sequence[Batch], resolved: ResolvedRun) -> str | None:
    try:
        for batch in batches:
            _check(batch, resolved)
    except UserError as error:
        return str(error)
    return None


def _check(batch: Batch, resolved: ResolvedRun) -> None:
    if not isinstance(batch, Batch):
        raise UserError(f"a step takes trainkit.Batch objects, not {type(batch).__name__}; see Batch.of")
    arrays = (each for name, each in vars(batch).items() if name != "rows" and each is not None)
    if not all(isinstance(each, np.ndarray) for each in arrays):
        raise UserError("a batch holds numpy arrays; Batch.of makes them from lists or tensors")
    (sources, targets), longest = resolved.codec.sizes, resolved.recipe.context_length
    if resolved.codec.translates != (batch.source is not None):
        raise UserError(
            f"this model's batches need {'sources' if resolved.codec.translates else 'no sources'}"
        )
    if batch.source is not None:
        _check_side("sources", batch.source, batch.source_lengths, sources, longest)
    _check_side("inputs", batch.inputs, batch.target_lengths, targets, longest)
    labels = np.where(batch.labels == IGNORED, 0, batch.labels)
    _check_side("labels", labels, batch.target_lengths, targets, longest)
    sequences = len(batch.target_lengths)
    if any(each is not None and len(each) != sequences for each in (batch.source_lengths, batch.scores)):
        raise UserError("a batch's source_lengths and scores must have one entry for each sequence")
    if not bool(batch.supervised_tokens) <= batch.rows <= sequences:
        raise UserError(f"a batch's rows count its examples, so they must be from 1 to {sequences}")


def _check_side(name: str, ids: Integers, lengths: Integers | None, size: int, longest: int) -> None:
    if lengths is None or not len(lengths) or lengths.min() < 1 or ids.shape != (lengths.sum(),):
        raise UserError(f"a batch's {name} must be sequences of at least one token, as long as their lengths")
    if lengths.max() > longest:
        raise UserError(f"a batch's {name} hold {lengths.max()} tokens, but context_length is {longest}")
    if ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= size:
        raise UserError(f"a batch's {name} must be token ids from 0 to {size - 1}")
