"""What `check` and `preview` show of a run: its plan, and its first examples. They write nothing."""

import filecmp
import logging
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from itertools import chain, groupby, islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from trainkit.comm import DistContext
from trainkit.config.loading.resolved import resolved_values
from trainkit.config.recipe import Recipe
from trainkit.data.batching import Bucket
from trainkit.data.codec.base import TextCodec
from trainkit.data.codec.building import needs_building, write_samples
from trainkit.data.corpus.corpora import Corpora
from trainkit.data.rows import unmask_tokens
from trainkit.data.stream import BatchedBucket
from trainkit.errors import UserError
from trainkit.formats.opening import base_weights
from trainkit.records import IGNORED, Batch, Cursor, Reading
from trainkit.runs.folder import RunFolder
from trainkit.specs.backend import backend_of
from trainkit.storage import check_not_existing
from trainkit.training.progress import Progress, reason_to_end
from trainkit.training.rank import warn_if_oversubscribed
from trainkit.training.run.resolve import Command, ResolvedRun, resolve_run
from trainkit.training.run.resume import report_changes

logger = logging.getLogger(__name__)

_MOST_SAMPLES = 256
_MOST_SAMPLED_TOKENS = 2**20


def plan_run(recipe: Recipe) -> dict[str, Any]:
    """Makes the checks that `train` would, and returns a `trainkit.Plan`."""
    recipe.fit.check(recipe.training.world_size)
    with _dry_run(recipe, "check") as resolved:
        _check_outputs(resolved)
        bucket, samples, largest = _first_data(resolved)
    training, corpora, saved = resolved.recipe.training, resolved.corpora, resolved.saved
    if saved:
        report_changes(resolved.recipe, saved)
    rule = "micro_batches_per_step" if recipe.training.micro_batches_per_step else "accum_count"
    is_kept = training.step_sizes != recipe.training.step_sizes
    batches = {"set_by": "the run's first start" if is_kept else rule, **_batches(resolved, bucket)}
    # torch comes last, so that every error above is quick.
    from trainkit.formats.weights import meta_model
    from trainkit.kernels.device import adapter_of, training_device
    from trainkit.training.model_setup import active_parameters, count_parameters
    from trainkit.training.plan.estimates import estimates

    _check_initial_weights(resolved)
    for notice in resolved.notices:
        logger.warning("%s", notice)
    if (device := training_device(training)).type == "cpu":
        warn_if_oversubscribed(training)
    parameters, trained = count_parameters(model := meta_model(resolved.description), recipe)
    # A seed or a date that was chosen just now is not the one that `train` will choose.
    shown = resolved.recipe.model_copy(update={"seed": recipe.seed, "chat_date": recipe.chat_date})
    return {
        "recipe": resolved_values(shown),
        "model_path": str(resolved.run.path),
        "resumes_from": saved and saved.manifest.step,
        "backend": backend_of(resolved.description.architecture),
        "device": str(device),
        "gpu_adapter": adapter_of(device),
        "compute_dtype": training.compute_dtype,
        "context_length": recipe.context_length,
        "corpora": _corpora(corpora),
        "files_to_build": list(map(str, needs_building(recipe, corpora.training))),
        "vocabulary_sizes": dict(zip(recipe.sides, resolved.codec.sizes, strict=False)),
        "parameters": parameters,
        "trained_parameters": trained,
        "active_parameters": active_parameters(model),
        "batches": batches,
        **estimates(resolved, device, samples, largest),
    }


def _dry_run(recipe: Recipe, command: Command) -> AbstractContextManager[ResolvedRun]:
    RunFolder(Path(recipe.training.model_path)).check_is_ours()
    return resolve_run(recipe, Corpora.open(recipe), DistContext(), command)


def _check_outputs(resolved: ResolvedRun) -> None:
    """Finds, without writing there, what would keep `train` from writing its folder, log and samples."""
    recipe, corpora = resolved.recipe, resolved.corpora.training
    log = Path(recipe.log_file) if recipe.log_file else None
    for key, path in {"training.model_path": resolved.run.path, "log_file": log}.items():
        if path is None:
            continue
        nearest = next(each for each in (path, *path.absolute().parents) if os.path.exists(each))  # noqa: PTH110
        if nearest != path and not nearest.is_dir():
            raise UserError(f"cannot write {path}: {nearest} is a file; choose another {key}")
        if not os.access(nearest, os.W_OK):
            raise UserError(
                f"cannot write {path}: {nearest} is read-only; make it writable, or choose another {key}"
            )
    if not (recipe.n_sample and recipe.save_data) or recipe.overwrite or resolved.run.recipe_file.exists():
        return
    paths = (recipe.sample_path(corpus.name, side) for corpus in corpora for side in recipe.sides)
    if existing := [path for path in paths if path.exists()]:
        with tempfile.TemporaryDirectory() as folder:
            write_samples(recipe.model_copy(update={"save_data": folder}), corpora, resolved.codec)
            for path in existing:
                if not filecmp.cmp(path, Path(folder, path.name), shallow=False):
                    check_not_existing(path, "set overwrite: true to replace it")


def _check_initial_weights(resolved: ResolvedRun) -> None:
    """Opens the weights that `train` would start from, unless a new run would have to download them."""
    from trainkit.training.embeddings import RemappedVocabulary, pretrained_rows

    training, parent = resolved.recipe.training, resolved.init_from.parent
    if resolved.saved:
        if parent and parent.description.adapter:
            base_weights(parent.base(), parent.description, parent.name)
    elif parent is None:
        pretrained_rows(training, resolved.description)
    elif resolved.init_from.is_local:
        weights = parent.native_weights()
        if training.update_vocab:
            RemappedVocabulary(weights, parent.description.codec, resolved.codec)


def _corpora(corpora: Corpora) -> dict[str, dict[str, Any]]:
    turn = sum(corpus.config.weight for corpus in corpora.training)
    return {
        corpus.name: {
            "files": corpus.file_count,
            "lines": len(corpus),
            "share": corpus.config.weight / turn if corpus in corpora.training else None,
            "validates": corpus in corpora.validation,
        }
        for corpus in [*corpora.training, *corpora.validation]
    }


def _first_data(resolved: ResolvedRun) -> tuple[BatchedBucket, list[Batch], list[Batch]]:
    """The first bucket, the first micro-batches, and the largest of those that the run would take next."""
    training, stream = resolved.recipe.training, resolved.stream
    start = Progress() if reason_to_end(resolved.recipe, resolved.progress) else resolved.progress
    largest = stream.largest_batches(start.cursor, start.step)
    buckets = (each for each in stream.buckets(Cursor()) if each.batches)
    # Only the traffic of model parallelism needs more than one bucket.
    is_split = training.parallel_dims(training.world_size).is_split or training.expert_parallel_size > 1
    first = next(buckets)
    return first, list(_samples(chain([first], buckets if is_split else []))), largest


def _samples(buckets: Iterable[BatchedBucket]) -> Iterator[Batch]:
    batches = (each.content.rows.batch(rows) for each in buckets for rows in each.batches)
    tokens = 0
    for batch in islice(batches, _MOST_SAMPLES):
        yield batch
        if (tokens := tokens + len(batch.labels)) > _MOST_SAMPLED_TOKENS:
            return


def _batches(resolved: ResolvedRun, bucket: BatchedBucket) -> dict[str, Any]:
    """Mean sizes, measured on the first bucket. It warns if the epochs end sooner than the recipe expects."""
    training, corpora = resolved.recipe.training, resolved.corpora
    rows, count = bucket.content.rows, len(bucket.batches)
    share_read = (sum(bucket.end.read.values()) - sum(bucket.start.read.values())) / sum(
        map(len, corpora.training)
    )
    steps_per_epoch = count / share_read / training.step_sizes[0]
    steps, limit = round(steps_per_epoch * (training.passes or 0)), training.step_limit
    if training.passes and not (limit and limit <= steps):
        if limit:
            logger.warning(
                "The %d epoch(s) end the run after about %d steps, before train_steps (%d)",
                *(training.passes, steps, limit),
            )
        if training.warms_up and training.warmup_for(steps) > steps:
            logger.warning(
                "The warm-up (%d steps) outlasts the run (about %d steps)", training.warmup_steps, steps
            )
    return {
        "micro_batches_per_step": training.step_sizes,
        "rows": len(rows) / count,
        "source_tokens": len(rows.source.values) / count,
        "target_tokens": len(rows.labels.values) / count,
        "supervised_tokens": int((rows.labels.values >= 0).sum()) / count,
        "steps_per_epoch": steps_per_epoch,
    }


def preview_run(recipe: Recipe, count: int) -> dict[str, Any]:
    """The first `count` examples of a run, as the model sees them."""
    with _dry_run(recipe, "preview") as resolved:
        bucket, codec = next(resolved.stream.buckets(Cursor())), resolved.codec
    content = bucket.content
    # The corpora take turns, so that a few examples show each of them.
    ends = np.cumsum(list(content.sizes.values())).tolist()
    by_corpus = [
        [(name, row) for row in range(end - size, min(end, end - size + count))]
        for (name, size), end in zip(content.sizes.items(), ends, strict=True)
    ]
    chosen = islice(filter(None, chain.from_iterable(zip_longest(*by_corpus))), count)
    return {
        "examples": [
            _example(content, name, row, codec, recipe.objective.needs.reading) for name, row in chosen
        ],
        "read": bucket.end.read,
        "dropped": bucket.end.dropped,
    }


def _example(bucket: Bucket, corpus: str, row: int, codec: TextCodec, reading: Reading) -> dict[str, Any]:
    batch, output = bucket.rows.batch(np.array([row])), codec.output_vocabulary
    targets = unmask_tokens(bucket.rows.labels.take(np.array([row])).values).tolist()
    mask = (batch.labels != IGNORED).astype(int).tolist()
    example: dict[str, Any] = {"corpus": corpus}
    if batch.source is not None:
        source = bucket.rows.source.take(np.array([row])).values.tolist()
        example |= {"source": codec.vocabularies["src"].tokens_of(source), "source_ids": source}
    if batch.scores is not None:
        example["score"] = float(str(batch.scores[0]))  # Widened directly, 0.9 would be 0.8999999761581421.
    extra: Any = batch.by_sequence["extra"][0] if batch.by_sequence else {}
    example |= {key: extra[key] for key in ("label", "margin", "reference") if extra.get(key) is not None}
    if reading == "prompts":
        example["segments"] = _segments(batch.inputs.tolist(), [0] * len(mask), codec)
    elif batch.group > 1:
        size, read = batch.target_lengths[0], slice(-1 if reading == "rankings" else None)
        for key, part in (("segments", slice(size)), ("rejected_segments", slice(size, None))):
            ids, marks = [int(batch.inputs[part][0]), *targets[part]], [0, *mask[part]]
            example[key] = _segments(ids[read], marks[read], codec)
    elif not all(mask):
        example["segments"] = _segments([int(batch.inputs[0]), *targets], [0, *mask], codec)
    return example | {
        "input": output.tokens_of(batch.inputs.tolist()),
        "input_ids": batch.inputs.tolist(),
        "target": output.tokens_of(targets),
        "target_ids": targets,
        "labels": batch.labels.tolist(),
        "loss_mask": mask,
        "sequence_lengths": batch.target_lengths.tolist(),
    }


def _segments(ids: list[int], mask: list[int], codec: TextCodec) -> list[dict[str, Any]]:
    """The text, split wherever the loss starts or stops."""
    segments, pipeline, done = [], codec.pipeline().only(), 0
    for is_trained, run in groupby(mask):
        part = ids[done : done + len(list(run))]
        segments.append(
            {"text": codec.decode_output(part, pipeline, ids[:done]), "trained": bool(is_trained)}
        )
        done += len(part)
    return segments
