"""Builds a run's objective, with its teacher and its reference."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from trainkit.config.sections.objective import objective_class
from trainkit.config.sections.training import TrainingConfig
from trainkit.errors import UserError
from trainkit.formats.description import ModelDescription
from trainkit.formats.model_folder import read_model
from trainkit.formats.opening import StoredModel
from trainkit.kernels.device import teacher_dtype
from trainkit.objectives.base import ModelView, Objective, RunContext
from trainkit.objectives.parts.sequences import exchanges_of, sequence_logprobs
from trainkit.objectives.parts.teacher import Teacher
from trainkit.parallel.step_runner import StepRunner
from trainkit.records import Batch, Cursor
from trainkit.storage import replacing
from trainkit.training.run.resolve import ResolvedRun
from trainkit.training.views import ModelViews

logger = logging.getLogger(__name__)

REFERENCE_FILE = "reference_logprobs.safetensors"


def build_objective(
    resolved: ResolvedRun, runner: StepRunner, views: ModelViews, divide: Callable[[Batch], list[Batch]]
) -> Objective:
    config, training, stored = resolved.recipe.objective, resolved.recipe.training, resolved.teacher
    teacher = stored and load_teacher(stored, training, resolved.description, runner.model.device)
    sequence_ranks = runner.sequence.comm if runner.sequence else None
    run = RunContext(
        resolved.description, resolved.world.control, resolved.recipe.seed, divide, views.reference
    )
    if config.needs.reference == "cached":
        run = replace(run, cached_logprobs=CachedLogprobs.of(resolved, run, views.live))
    return objective_class(config.type)(config.options, training, runner.model, teacher, sequence_ranks, run)


def load_teacher(
    stored: StoredModel, training: TrainingConfig, description: ModelDescription, device: torch.device
) -> Teacher:
    ours, theirs = description.codec.start_id, stored.description.codec.start_id
    start_ids = None if ours is None or theirs is None else (ours, theirs)
    return Teacher(read_model(stored, device, teacher_dtype(training, device)), start_ids)


@dataclass(frozen=True)
class CachedLogprobs:
    """The first weights' log-probability of each reply in the data, by the hash of its sequence."""

    table: dict[int, float]
    path: Path

    @classmethod
    def of(cls, resolved: ResolvedRun, run: RunContext, first_weights: ModelView) -> "CachedLogprobs":
        """A new run computes them, and a resumed one reads them."""
        path = resolved.run.path / REFERENCE_FILE
        if resolved.saved:
            try:
                stored = load_file(path)
            except (OSError, SafetensorError) as error:
                raise UserError(f"cannot read {path}, which is this run's only reference: {error}") from error
            return cls(dict(zip(stored["keys"].tolist(), stored["logprobs"].tolist(), strict=True)), path)
        logger.info("Computing the reference's log-probabilities of all pairs")
        table: dict[int, float] = {}
        for batches in _all_batches(resolved):
            with first_weights() as model:
                local = [
                    pair
                    for batch in run.comm.share(batches)
                    for pair in zip(
                        _keys(batch), sequence_logprobs(model, batch, run.divide).tolist(), strict=True
                    )
                ]
            table = {key: value for share in run.comm.gather(local) for key, value in share} | table
        if run.comm.is_leader:
            arrays: dict[str, NDArray[Any]] = {
                "keys": np.array(list(table), np.uint64),
                "logprobs": np.array(list(table.values()), np.float32),
            }
            with replacing(path) as draft:
                draft.write_bytes(save(arrays))
        return cls(table, path)

    def __call__(self, batch: Batch) -> NDArray[np.float32]:
        """[sequences]"""
        keys = _keys(batch)
        if not self.table.keys() >= set(keys):
            hint = "its data changed, or a transform is random; set precompute_ref_log_probs: false"
            raise UserError(f"{self.path} lacks a pair of this run: {hint}, in a new training.model_path")
        return np.array([self.table[each] for each in keys], np.float32)


def _keys(batch: Batch) -> list[int]:
    return [each.key for each in exchanges_of(batch)]


def _all_batches(resolved: ResolvedRun) -> Iterator[list[Batch]]:
    """Those of the first epoch, a bucket at a time, and then those of each validation set."""
    for bucket in resolved.stream.buckets(Cursor()):
        yield [bucket.content.rows.batch(each) for each in bucket.batches]
        if all(bucket.end.read.get(each.name, 0) >= len(each) for each in resolved.corpora.training):
            break
    for each in resolved.eval_sets:
        yield list(each.batches(resolved.world.control))
