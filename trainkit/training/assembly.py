"""Builds the parts of a run from its setup, and starts the loop."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from trainkit.adapters.adapting import Frozen, adapt, attach, trained_outlines
from trainkit.checkpoint.state import TrainingState
from trainkit.checkpoint.store import CheckpointStore, Retention
from trainkit.config.resolved import resolved_values, to_yaml
from trainkit.config.training import TrainingConfig
from trainkit.data.prefetch import prefetched
from trainkit.data.stream import DataStream
from trainkit.errors import UserError
from trainkit.formats.weights import skeleton
from trainkit.model.placement import allocate, pick_device
from trainkit.model.transformer import Transformer
from trainkit.optim.schedules import LearningRate
from trainkit.parallel.arranging import arrange
from trainkit.parallel.passes import Passes
from trainkit.parallel.recompute import recompute_parts
from trainkit.parallel.wire import Wire
from trainkit.peers import Seat
from trainkit.records import Step
from trainkit.runs.folder import SavedStep
from trainkit.training.agreement import require_same
from trainkit.training.board import require_tensorboard
from trainkit.training.engine import Engine
from trainkit.training.entropy import EntropyProbe, measures_entropy
from trainkit.training.fast_paths import tune_for_device
from trainkit.training.first_state import Base, sharded_frozen, training_state
from trainkit.training.freezing import fixed_names, spare_gradients
from trainkit.training.inheritance import KEEPS_STEP
from trainkit.training.journal import Journal, WrittenJournal
from trainkit.training.loop import Loop
from trainkit.training.preparation import Setup
from trainkit.training.prior_loading import load_prior
from trainkit.training.profiling.arithmetic import Arithmetic
from trainkit.training.profiling.profiler import Profiler, RunningProfiler
from trainkit.training.progress import Progress
from trainkit.training.reporter import Reporter
from trainkit.training.resuming import fingerprints, inherited_progress, report_changes, starting_progress
from trainkit.training.saver import Saver
from trainkit.training.signals import StopRequest
from trainkit.training.timetable import Timetable
from trainkit.training.usage import Usage
from trainkit.training.validation import Validator

logger = logging.getLogger(__name__)


def training_device(config: TrainingConfig, local_rank: int = 0) -> torch.device:
    return pick_device(config.device, config.gpu_ranks, index=local_rank, mend="training.device=cpu")


def run_training(setup: Setup, stream: DataStream) -> Progress:
    """Trains until the run is over. The leader holds the run folder's lock."""
    recipe, training, timetable = setup.recipe, setup.recipe.training, Timetable(setup.recipe)
    if setup.team.is_leader:
        require_tensorboard(recipe)
    description, parentage, validator = setup.description, setup.parentage, Validator(setup)
    now = fingerprints(recipe, setup.corpora, stream.fingerprint, setup.accum_count)
    now |= {"legacy": parentage.legacy} if parentage.legacy else {}
    progress = starting_progress(recipe, setup.saved, now)
    if parentage.state and training.reset_optim in KEEPS_STEP:
        progress = _going_on(setup, parentage.state, stream, now)
    retention = Retention(training.keep_checkpoint, training.keep_checkpoint_every)
    checkpoints = CheckpointStore(
        setup.run, description, resolved_values(recipe), now, retention, setup.team.saving
    )
    checkpoints.tidy(progress.step, progress.ranking.best_step)
    if stream.has_ended(progress.cursor):
        progress = replace(progress, data_ends_at=progress.step)
    if reason := timetable.reason_to_end(progress):
        _open_journal(setup, progress.step)
        checkpoints.prune()
        logger.info(
            "Nothing to do: the run in %s is already at step %d, and %s",
            setup.run.path,
            progress.step,
            reason,
        )
        return progress
    if setup.saved:
        logger.info("Resuming from %s", setup.saved.path)
        report_changes(recipe, setup.saved)
    base = Base.open(setup) if description.adapter else None
    checkpoints.description = base.description if base else description
    if setup.team.is_leader:
        # The recipe goes first: it is what marks the folder as a run's.
        setup.run.write_recipe(to_yaml(checkpoints.recipe))
    return _run_loop(
        setup, base, stream, validator, checkpoints, _with_run_length(progress, timetable, stream)
    )


def _going_on(setup: Setup, state: SavedStep, stream: DataStream, now: dict[str, Any]) -> Progress:
    """From the step of `train_from`. A new run that is over before it starts is the user's slip."""
    progress = inherited_progress(setup.recipe, state, now)
    ended = replace(progress, data_ends_at=progress.step) if stream.has_ended(progress.cursor) else progress
    if reason := Timetable(setup.recipe).reason_to_end(ended):
        mend = "lengthen the run, or set training.reset_optim: all to count from step 1"
        raise UserError(
            f"there is nothing to do: train_from is at step {progress.step}, and {reason}; {mend}"
        )
    logger.info(
        "Going on from step %d of train_from, as reset_optim is %s",
        progress.step,
        setup.recipe.training.reset_optim,
    )
    return progress


def _run_loop(
    setup: Setup,
    base: Base | None,
    stream: DataStream,
    validator: Validator,
    checkpoints: CheckpointStore,
    progress: Progress,
) -> Progress:
    training, timetable, team = setup.recipe.training, Timetable(setup.recipe), setup.team
    passes, frozen = _laid_out(setup, base)
    state, grid = training_state(setup, passes, base, frozen), training.grid(team.size)
    width, run_length = (
        state.model.architecture.decoder.hidden_size,
        training.step_limit or progress.data_ends_at,
    )
    compiles = tune_for_device(training, state.model.device, team)
    learning_rate = LearningRate(training, width, run_length)
    engine = Engine(state, passes, training, learning_rate, team.control, compiles=compiles)
    last_step = min(filter(None, (training.step_limit, progress.data_ends_at)), default=None)
    validate, usage = partial(validator.run, state, passes.sequence), Usage(state, passes, team)
    probe = _probe(setup, state)
    journal = _open_journal(setup, progress.step)
    reporter = Reporter(journal, training.normalization, progress.step, last_step)
    profiler = _profiler(setup, passes, journal)
    saver = Saver(checkpoints, state, reporter, team.control, profiler.clock)
    loop = Loop(timetable, engine, validate, probe, reporter, saver, usage, profiler, team.control)
    seat = Seat(grid.places()[team.rank]["data"], grid.data)
    with ExitStack() as stack:
        steps: Iterator[Step] = stream.steps(
            progress.cursor, progress.step + 1, timetable.micro_batches_at, seat
        )
        if training.num_workers:
            steps = stack.enter_context(closing(prefetched(steps, training.prefetch_factor)))
        stack.enter_context(reporter)
        progress = loop.run(steps, progress, stack.enter_context(StopRequest(announces=team.is_leader)))
    reason = timetable.reason_to_end(progress) or timetable.data_is_used_up
    logger.info("Finished at step %d (%s)", progress.step, reason)
    reporter.summarise(progress, setup.recipe.criterion)
    return progress


def _open_journal(setup: Setup, step: int) -> Journal:
    return WrittenJournal(setup.recipe, setup.run, step) if setup.team.is_leader else Journal()


def _profiler(setup: Setup, passes: Passes, journal: Journal) -> Profiler:
    if not setup.recipe.training.is_timed:
        return Profiler()
    arithmetic = Arithmetic(skeleton(setup.description))
    profiler = RunningProfiler(setup.recipe.training, passes.model, arithmetic, setup.team, journal)
    passes.clock = profiler.clock
    return profiler


def _probe(setup: Setup, state: TrainingState) -> EntropyProbe | None:
    training, team, description = setup.recipe.training, setup.team, setup.description
    # The leader decides, as a key that is unset on one node may be spelt out on another.
    is_on = team.control.from_leader(measures_entropy(training, team.size, skeleton(description)))
    return EntropyProbe(description, training, state, team.control) if is_on else None


def _with_run_length(progress: Progress, timetable: Timetable, stream: DataStream) -> Progress:
    """Counts the steps in the data, but only for a learning rate that depends on their number."""
    training = timetable.recipe.training
    if training.step_limit or progress.data_ends_at or not training.needs_run_length:
        return progress
    logger.info("Counting the steps in %d epoch(s), for the learning rate", training.passes)
    last_step = stream.last_step(progress.cursor, progress.step + 1, timetable.micro_batches_at)
    if training.warmup_for(last_step) > last_step:
        logger.warning("The warm-up (%d steps) outlasts the run (%d steps)", training.warmup_steps, last_step)
    return replace(progress, data_ends_at=last_step)


def _laid_out(setup: Setup, base: Base | None) -> tuple[Passes, Frozen]:
    """Model on the meta device -> adapters -> recomputation -> splits -> ZeRO's layout, which allocates."""
    training, team, description = setup.recipe.training, setup.team, setup.description
    device, grid = training_device(training, team.local_rank), training.grid(team.size)
    require_same(team, {"the device": device.type}, "set training.device")
    model = Transformer(description.architecture, *setup.codec.sizes)
    model.allow_fused_attention = training.self_attn_backend == "flash"
    adapter = description.adapter
    adapter_dropout = adapt(model, adapter.adaptation, training.storage_dtype) if adapter else None
    spare_gradients(model, setup.recipe)
    _announce(setup, model, device)
    frozen = _with_base(setup, model, base, device) if base else {}
    recompute_parts(model, training.recomputed(grid.sequence))
    give_memory = partial(allocate, device=device, dtype=training.storage_dtype)
    if grid.is_split:
        # Imported late, because DTensor and the pipeline's engine take a second to load.
        from trainkit.parallel.splitting import split_model

        passes = split_model(model, setup.recipe, team, device, give_memory)
    else:
        layout = arrange(model, device, [range(team.size)], Wire(training, team.meter), give_memory)
        passes = Passes(model, layout, training)
    passes.adapter_dropout = adapter_dropout
    passes.prior = load_prior(training, description, device)
    return passes, frozen


def _with_base(setup: Setup, model: Transformer, base: Base, device: torch.device) -> Frozen:
    """Each frozen weight is held in the type that it is stored in, so that nothing of the base is rounded."""
    training, adapter = setup.recipe.training, base.description.adapter
    require_same(
        setup.team, {"the base": adapter and adapter.base_fingerprint}, "give every node the same files"
    )
    sharded = sharded_frozen(model, base.description, training, setup.team.size)
    for name in sharded:
        model.get_parameter(name).data = base.weights.outlines[name]
    frozen = base.resident(model, sharded, device)
    attach(model, frozen, training.storage_dtype)
    return frozen


def _announce(setup: Setup, model: Transformer, device: torch.device) -> None:
    recipe, training, ranks = setup.recipe, setup.recipe.training, setup.team.size
    splits = f" ({training.grid(ranks)})" if training.grid(ranks).is_split else ""
    where = (
        f"{ranks} {device.type} ranks{splits} at ZeRO stage {training.zero_stage}" if ranks > 1 else device
    )
    fixed, total = fixed_names(model, recipe), sum(each.numel() for each in model.parameters())
    trained = sum(each.numel() for name, each in trained_outlines(model).items() if name not in fixed)
    what = f"{trained:,} of {total:,} parameters" if trained < total else f"{total:,} parameters"
    what += f" from {training.train_from}" if training.train_from else ""
    logger.info("Training %s on %s in %s, with seed %d", what, where, training.compute_dtype, recipe.seed)
    lineage = setup.description.lineage
    for notice in [*training.idle_ranks(ranks), *(lineage.notices if lineage else ())]:
        logger.warning("%s", notice)
