"""What `check` and `preview` show of a recipe's run: its plan, and its first examples."""

import logging
import tempfile
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, groupby, islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from trainkit.comm import DistContext
from trainkit.config.loading.resolved import resolved_values
from trainkit.config.recipe import Recipe
from trainkit.data.batching import Bucket
from trainkit.data.codec import building
from trainkit.data.codec.base import TextCodec
from trainkit.data.codec.loading import load_codec
from trainkit.data.corpus.corpora import Corpora
from trainkit.data.rows import unmask_tokens
from trainkit.data.stream import CutBucket, DataStream
from trainkit.formats.opening import base_weights
from trainkit.records import IGNORED, Batch, Cursor
from trainkit.runs.folder import RunFolder
from trainkit.training.metrics.writer import check_tensorboard
from trainkit.training.run.init_from import InitFrom
from trainkit.training.run.resolve import with_compute_dtype, with_seed, with_step_size
from trainkit.training.run.resume import (
    check_same_data,
    check_same_model,
    check_same_tokenizer,
    report_changes,
)
from trainkit.training.teacher import open_teacher, with_pinned_teacher

logger = logging.getLogger(__name__)

# The first examples of a run, as the model sees them.


def preview_run(recipe: Recipe, count: int) -> dict[str, Any]:
    corpora = Corpora.open(recipe)
    run = RunFolder(Path(recipe.training.model_path))
    recipe = with_seed(recipe, run)
    init_from = InitFrom.of(recipe, saved := run.newest_manifest())
    is_built = not building.needs_building(recipe, corpora.training)
    codec = init_from.codec(recipe) if is_built else _trial_codec(recipe, corpora)
    init_from.suit(recipe, corpora, codec, saved)
    with DataStream(recipe, corpora.training, codec) as stream:
        stream.check_corpora()
        bucket = next(stream.buckets(Cursor()))
    content = bucket.content
    # The corpora take turns, so that a few examples show each of them.
    ends = np.cumsum(list(content.sizes.values())).tolist()
    by_corpus = [
        [(name, row) for row in range(end - size, min(end, end - size + count))]
        for (name, size), end in zip(content.sizes.items(), ends, strict=True)
    ]
    chosen = islice(filter(None, chain.from_iterable(zip_longest(*by_corpus))), count)
    return {
        "examples": [_example(content, name, row, codec) for name, row in chosen],
        "read": bucket.end.read,
        "dropped": bucket.end.dropped,
    }


def _trial_codec(recipe: Recipe, corpora: Corpora) -> TextCodec:
    """Builds what is missing in a temporary folder, just as `train` would build it for good."""
    logger.info("The tokenizer is not built yet, so this preview builds one that it does not keep")
    with tempfile.TemporaryDirectory() as folder:

        def moved(name: str | None) -> str | None:
            is_missing = name and not Path(name).exists()
            return str(Path(folder, *Path(str(name)).absolute().parts[1:])) if is_missing else name

        options = recipe.transforms_configs.sentencepiece
        models = {key: moved(getattr(options, key)) for key in ("src_subword_model", "tgt_subword_model")}
        transforms = recipe.transforms_configs.model_copy(
            update={"sentencepiece": options.model_copy(update=models)}
        )
        trial = recipe.model_copy(
            update={
                "src_vocab": moved(recipe.src_vocab),
                "tgt_vocab": moved(recipe.tgt_vocab),
                "transforms_configs": transforms,
                "training": recipe.training.model_copy(update={"model_path": folder}),
            }
        )
        building.build_subword_models(trial, corpora.training)
        building.build_vocabularies(trial, corpora.training)
        return load_codec(trial)


def _example(bucket: Bucket, corpus: str, row: int, codec: TextCodec) -> dict[str, Any]:
    batch, output = bucket.rows.batch(np.array([row])), codec.output_vocabulary
    targets = unmask_tokens(bucket.rows.labels.take(np.array([row])).values).tolist()
    mask = (batch.labels != IGNORED).astype(int).tolist()
    example: dict[str, Any] = {"corpus": corpus}
    if batch.source is not None:
        example["source"] = codec.vocabularies["src"].tokens_of(batch.source.tolist())
        example["source_ids"] = batch.source.tolist()
    if batch.scores is not None:
        example["score"] = float(str(batch.scores[0]))  # Widened directly, 0.9 would be 0.8999999761581421.
    if not all(mask):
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
    """The text, cut wherever the loss starts or stops."""
    segments, pipeline, done = [], codec.pipeline().only(), 0
    for is_trained, run in groupby(mask):
        own = ids[done : done + len(list(run))]
        segments.append({"text": codec.decode_output(own, pipeline, ids[:done]), "trained": bool(is_trained)})
        done += len(own)
    return segments


_MOST_SAMPLES = 256
_MOST_SAMPLED_TOKENS = 2**20


def plan_run(recipe: Recipe) -> dict[str, Any]:
    recipe.fit.require(recipe.training.world_size)
    check_tensorboard(recipe)
    run = RunFolder(Path(recipe.training.model_path))
    run.check_is_ours()
    corpora, saved = Corpora.open(recipe), run.newest_sound_step()
    training = recipe.training
    sized = with_step_size(with_pinned_teacher(recipe), saved, training.world_size)
    sized = with_compute_dtype(sized, saved, DistContext()) if saved else sized
    seeded = with_seed(sized, run, saved)
    to_build = building.needs_building(recipe, corpora.training)
    init_from = InitFrom.of(recipe, saved)
    codec = None if to_build else init_from.codec(recipe)
    if saved:
        check_same_model(seeded, saved)
        check_same_data(seeded, corpora, saved)
        if codec:
            check_same_tokenizer(seeded, codec, saved)
        report_changes(seeded, saved)
    if codec:
        init_from.suit(recipe, corpora, codec, saved)
    description = init_from.describe(recipe, codec, corpora) if codec else None
    teacher = open_teacher(training, description)
    rule = "micro_batches_per_step" if training.micro_batches_per_step else "accum_count"
    is_kept = sized.training.step_sizes != training.step_sizes
    bucket, samples, largest = (
        _first_data(seeded, corpora, codec, is_new=not saved) if codec else (None, [], [])
    )
    batches = {"set_by": "the run's first start" if is_kept else rule, **_batches(seeded, corpora, bucket)}
    # torch comes last, so that every error above is quick.
    from trainkit.formats.weights import meta_model
    from trainkit.kernels.device import training_device
    from trainkit.models.transformer import NativeModel
    from trainkit.training.embeddings import pretrained_rows
    from trainkit.training.memory.footprint import Footprint
    from trainkit.training.model_setup import fixed_names
    from trainkit.training.plan.estimates import estimate_memory, parallel_plan, shard_at
    from trainkit.training.progress import Progress

    limits = [getattr(recipe, f"{recipe.vocabulary_side(side)}_vocab_size") for side in recipe.sides]
    sizes = codec.sizes if codec else (limits[0], limits[-1])
    outline = (
        partial(meta_model, description)
        if description
        else partial(NativeModel, recipe.model.resolved(), *sizes)
    )
    model, device, sized = (
        outline(),
        training_device(training),
        with_compute_dtype(sized, saved, DistContext()),
    )
    footprint = Footprint(sized, outline, description, device, teacher)
    earlier = Progress.from_json(saved.manifest.progress).pass_limit if saved else None
    describe = partial(init_from.describe, codec=codec, corpora=corpora) if codec and not saved else None
    parent = init_from.parent
    if saved and parent and parent.description.adapter:
        base_weights(parent.base(), parent.description, parent.name)
    if description and not saved:
        pretrained_rows(training, description)
    fixed = fixed_names(model, recipe)
    trained = [each for name, each in model.named_parameters() if each.requires_grad and name not in fixed]
    plan: dict[str, Any] = {
        "recipe": resolved_values(sized),
        "model_path": str(run.path),
        "resumes_from": saved and saved.manifest.step,
        "device": str(device),
        "compute_dtype": sized.training.compute_dtype,
        "context_length": recipe.context_length,
        "corpora": _corpora(corpora),
        "files_to_build": list(map(str, to_build)),
        "vocabulary_sizes": dict(zip(recipe.sides, sizes, strict=False)),
        "parameters": sum(each.numel() for each in model.parameters()),
        "trained_parameters": sum(each.numel() for each in trained),
        "batches": batches,
        **estimate_memory(footprint, samples, largest, earlier, describe),
        **parallel_plan(sized, footprint.model),
    }
    for rank in plan["ranks"]:
        rank["shard"] = shard_at(rank["place"], plan["layout"])
    return plan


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


def _first_data(
    recipe: Recipe, corpora: Corpora, codec: TextCodec, *, is_new: bool
) -> tuple[CutBucket, list[Batch], list[Batch]]:
    """The first bucket, the first micro-batches and the largest. Only splits need more than that bucket."""
    with DataStream(recipe, corpora.training, codec) as stream:
        stream.check_corpora()
        if is_new:
            stream.account_for_drops(Cursor())
        largest = stream.largest_batches(Cursor(), 0)
        buckets = (each for each in stream.buckets(Cursor()) if each.batches)
        first, is_split = next(buckets), recipe.training.grid(recipe.training.world_size).is_split
        return first, list(_samples(chain([first], buckets if is_split else []))), largest


def _samples(buckets: Iterable[CutBucket]) -> Iterator[Batch]:
    batches = (each.content.rows.batch(rows) for each in buckets for rows in each.batches)
    tokens = 0
    for batch in islice(batches, _MOST_SAMPLES):
        yield batch
        if (tokens := tokens + len(batch.labels)) > _MOST_SAMPLED_TOKENS:
            return


def _batches(recipe: Recipe, corpora: Corpora, bucket: CutBucket | None) -> dict[str, Any]:
    """Mean sizes are measured on the first bucket, and are None until the tokenizer exists."""
    training = recipe.training
    plan: dict[str, Any] = {
        "micro_batches_per_step": training.step_sizes,
        **dict.fromkeys(("rows", "source_tokens", "target_tokens", "supervised_tokens", "steps_per_epoch")),
    }
    if bucket is None:
        return plan
    rows, count = bucket.content.rows, len(bucket.batches)
    share_read = (sum(bucket.end.read.values()) - sum(bucket.start.read.values())) / sum(
        map(len, corpora.training)
    )
    steps_per_epoch = count / share_read / training.step_sizes[0]
    if training.step_limit is None and training.warms_up and training.warmup_ratio is None:
        steps = round(steps_per_epoch * (training.passes or 1))
        if training.warmup_steps > steps:
            logger.warning(
                "The warm-up (%d steps) outlasts the run (about %d steps)", training.warmup_steps, steps
            )
    return plan | {
        "rows": len(rows) / count,
        "source_tokens": len(rows.source.values) / count,
        "target_tokens": len(rows.labels.values) / count,
        "supervised_tokens": int((rows.labels.values >= 0).sum()) / count,
        "steps_per_epoch": steps_per_epoch,
    }
