"""What a recipe's run will be: its data, its model, its batches and its memory."""

import logging
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from trainkit.config.recipe import Recipe
from trainkit.config.resolved import resolved_values
from trainkit.data import tokenizer_building as building
from trainkit.data.codec import TextCodec
from trainkit.data.corpus import Corpora
from trainkit.data.stream import CutBucket, DataStream
from trainkit.formats.opening import base_weights
from trainkit.peers import DistContext
from trainkit.records import Batch, Cursor
from trainkit.runs.folder import RunFolder
from trainkit.training import resuming
from trainkit.training.board import check_tensorboard
from trainkit.training.parentage import InitFrom
from trainkit.training.precision import with_compute_dtype
from trainkit.training.preparation import with_seed, with_step_size
from trainkit.training.prior_loading import open_teacher, with_pinned_teacher

logger = logging.getLogger(__name__)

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
        resuming.check_same_model(seeded, saved)
        resuming.check_same_data(seeded, corpora, saved)
        if codec:
            resuming.check_same_tokenizer(seeded, codec, saved)
        resuming.report_changes(seeded, saved)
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
    from trainkit.model.transformer import NativeModel
    from trainkit.training.choreography import parallel_plan, shard_at
    from trainkit.training.forecast import estimate_memory
    from trainkit.training.freezing import fixed_names
    from trainkit.training.memory.footprint import Footprint
    from trainkit.training.placing import training_device
    from trainkit.training.pretrained_rows import pretrained_rows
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
