"""Checks batches that a caller has made, and makes a step of them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from trainkit.errors import UserError
from trainkit.records import IGNORED, Batch, Integers, Step
from trainkit.training.preparation import Setup


def step_with(batches: Sequence[Batch], place: Step, setup: Setup) -> Step:
    """`place` gives the step's number and its position in the data. All ranks call it."""
    # A refusal reaches every rank, so that a caller who catches it stays in step with the rest.
    for rank, fault in enumerate(setup.team.control.gather(_fault_among(batches, setup))):
        if fault:
            raise UserError(f"rank {rank}: {fault}" if setup.team.size > 1 else fault)
    seat, scores = setup.seat, [each.scores for each in batches if each.scores is not None]
    counts = (
        len(batches),
        sum(each.supervised_tokens for each in batches),
        sum(each.rows for each in batches),
        sum(int(np.count_nonzero(~np.isnan(each))) for each in scores),
    )
    # Ranks that split a micro-batch share a seat, and it counts once.
    by_seat: dict[int, list[int]] = {}
    for number, *own in setup.team.control.gather([seat.rank, *counts]):
        if by_seat.setdefault(number, own) != own:
            raise UserError("ranks that split a model or a sequence must be given the same batches")
    if len({own[0] for own in by_seat.values()}) > 1:
        raise UserError("all ranks must be given equally many batches")
    total, tokens, rows, scored = map(sum, zip(*by_seat.values(), strict=True))
    if not tokens:
        raise UserError("a step needs at least one token that carries a loss")
    indices = range(seat.rank, total, seat.size)
    return replace(place, batches=list(batches), indices=indices, tokens=tokens, rows=rows, scored=scored)


def _fault_among(batches: Sequence[Batch], setup: Setup) -> str | None:
    try:
        for batch in batches:
            _check(batch, setup)
    except UserError as error:
        return str(error)
    return None


def _check(batch: Batch, setup: Setup) -> None:
    if not isinstance(batch, Batch):
        raise UserError(f"a step takes trainkit.Batch objects, not {type(batch).__name__}; see Batch.of")
    arrays = (each for name, each in vars(batch).items() if name != "rows" and each is not None)
    if not all(isinstance(each, np.ndarray) for each in arrays):
        raise UserError("a batch holds numpy arrays; Batch.of makes them from lists or tensors")
    (sources, targets), longest = setup.codec.sizes, setup.recipe.context_length
    if setup.codec.translates != (batch.source is not None):
        raise UserError(f"this model's batches need {'sources' if setup.codec.translates else 'no sources'}")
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
