"""Builds a rank's shard of the model on its device, and gives it its weights and training state."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from trainkit.adapters import (
    Frozen,
    apply_adapters,
    attach_frozen,
    frozen_names,
    init_adapter_weights,
    is_quantized,
    trainable_meta_tensors,
)
from trainkit.checkpoint.state import TrainingState
from trainkit.config.checks.model import frozen_modules
from trainkit.config.recipe import Recipe
from trainkit.config.sections.objective import objective_class
from trainkit.config.sections.training import TrainingConfig
from trainkit.formats.description import ModelDescription
from trainkit.formats.opening import StoredModel, base_weights
from trainkit.formats.weights import ResizedWeights, Weights, held_weight, meta_model
from trainkit.kernels.device import allocate, training_device
from trainkit.kernels.linear import matmul_nt
from trainkit.kernels.quantized import QuantizedWeight
from trainkit.models.transformer import NativeModel, init_weights
from trainkit.objectives.base import Objective
from trainkit.optim.muon import MatrixWork
from trainkit.optim.optimizer import Optimizer, WeightAverage
from trainkit.parallel.activation_checkpoint import checkpoint_modules
from trainkit.parallel.data.apply import apply_data_parallel
from trainkit.parallel.data.comm import DataParallelComm
from trainkit.parallel.step_runner import StepRunner
from trainkit.runs.folder import STATE_FOLDER, RunFolder
from trainkit.training.embeddings import RemappedVocabulary, pretrained_rows
from trainkit.training.run.eole_state import state_folder
from trainkit.training.run.resolve import ResolvedRun, check_ranks_agree
from trainkit.training.teacher import load_teacher

logger = logging.getLogger(__name__)

# Keeps the weights that a recipe freezes out of training, in a run without an adapter.


def fixed_names(model: nn.Module, recipe: Recipe) -> frozenset[str]:
    """Of a whole model. An adapter's run has none: its adaptation leaves the frozen modules out."""
    paths = [] if recipe.training.adapts else frozen_modules(recipe.model, recipe.training)
    fixed = {parameter for path in paths for parameter in model.get_submodule(path).parameters()}
    return frozenset(name for name, parameter in model.named_parameters() if parameter in fixed)


def spare_gradients(model: nn.Module, recipe: Recipe) -> None:
    """Not in a pipeline, whose schedule wants a backward pass from every stage."""
    if recipe.training.pipeline_parallel_size == 1:
        for name in fixed_names(model, recipe):
            model.get_parameter(name).requires_grad_(False)


# Gives a run's model its values: the frozen base, the first weights, and any state that is restored.


# The groups of a checkpoint's tensors that a new run takes, by `reset_optim`.
_KEPT_GROUPS = {
    "none": ("weights", "optimizer", "average"),
    "states": ("weights", "average"),
    "keep_states": ("weights", "optimizer"),
}


@dataclass(frozen=True)
class FrozenBase:
    """The weights under an adapter, and the description of a model that records their fingerprint."""

    weights: Weights
    description: ModelDescription
    stored: StoredModel

    @classmethod
    def open(cls, resolved: ResolvedRun) -> "FrozenBase":
        description, parent = resolved.description, resolved.init_from.parent
        assert parent and description.adapter
        stored = parent.base() if parent.description.adapter else parent
        weights, fingerprint = base_weights(stored, description, parent.name)
        adapter = replace(description.adapter, base=stored.name, base_fingerprint=fingerprint)
        return cls(weights, replace(description, adapter=adapter), stored)

    def keep_in(self, run: RunFolder) -> None:
        """A step of another run may be pruned by that run, so this one holds on to its model."""
        assert self.description.adapter and self.description.adapter.base_fingerprint
        if self.stored.step_folder:
            run.keep_base(self.stored.folder, self.description.adapter.base_fingerprint)

    def resident(self, model: nn.Module, sharded: Iterable[str], device: torch.device) -> Frozen:
        """The frozen weights that every rank holds whole. They are read and packed one at a time."""
        assert self.description.adapter
        adaptation, skipped = self.description.adapter.adaptation, set(sharded)
        frozen = {
            name: held_weight(self.weights, name, adaptation, device)
            for name in frozen_names(model)
            if name not in skipped
        }
        if packed := [each for each in frozen.values() if isinstance(each, QuantizedWeight)]:
            bits = 8 * sum(each.nbytes for each in packed) / sum(each.shape.numel() for each in packed)
            done = f"Quantized {len(packed)} layers to {adaptation.quant_type}"
            done = done if adaptation.quantized else f"{len(packed)} layers of the base stay packed"
            logger.info("%s: %.2f bits a weight", done, bits)
        return frozen


def sharded_frozen(
    model: nn.Module, description: ModelDescription, training: TrainingConfig, ranks: int
) -> list[str]:
    """The frozen weights that stay parameters, for ZeRO's stage 3 to divide: the unpacked matrices."""
    if description.adapter is None or training.zero_stage < 3 or training.shards(ranks) == 1:
        return []
    adaptation = description.adapter.adaptation
    return [
        name
        for name in frozen_names(model)
        if model.get_parameter(name).ndim > 1
        and not is_quantized(name, adaptation)
        and not description.scheme_of(name)
    ]


def training_state(
    resolved: ResolvedRun, passes: StepRunner, base: FrozenBase | None, frozen: Frozen
) -> TrainingState:
    """Weights -> optimizer -> restored state."""
    training, layout = resolved.recipe.training, passes.layout
    # Under another vocabulary, the tensors of `train_from`'s state have other rows.
    kept = None if training.update_vocab else resolved.init_from.state
    layout.fixed = fixed_names(meta_model(resolved.description), resolved.recipe)
    if base:
        for name in (each for each in layout.local if each not in layout.trained):
            layout.fill(name, base.weights.read(name))
    if not (resolved.saved or kept):
        for name, values in _first_weights(resolved, base, list(layout.trained)):
            layout.fill(name, values)
    average = WeightAverage(layout.trained, training.average_decay, training.average_every)
    dtype = torch.bfloat16 if training.compute_dtype == "bf16" else torch.float32
    work = MatrixWork(layout.matrices(), matmul_nt, dtype)
    optimizer = Optimizer(layout.stepped, training, training.lora_plus_ratio, work)
    state = TrainingState(passes.model, layout, optimizer, average, frozen)
    if resolved.saved:
        state.restore(resolved.saved.path / STATE_FOLDER)
    elif kept:
        assert resolved.init_from.parent
        with state_folder(
            resolved.init_from.parent, kept, resolved.run.path, resolved.world.control
        ) as folder:
            state.restore(folder, _KEPT_GROUPS[training.reset_optim])
    return state


def _first_weights(
    resolved: ResolvedRun, base: FrozenBase | None, names: list[str]
) -> Iterable[tuple[str, Tensor]]:
    recipe, description, parent = resolved.recipe, resolved.description, resolved.init_from.parent
    if parent is None:
        rule = recipe.training.param_init_method, recipe.training.param_init, recipe.seed
        rows, drawn = (
            pretrained_rows(recipe.training, description),
            init_weights(meta_model(description), *rule, names),
        )
        return ((name, rows[name].put_in(values) if name in rows else values) for name, values in drawn)
    if base is None:
        return _inherited_weights(resolved, parent, names)
    fresh = init_adapter_weights(meta_model(description), names, base.weights.read, recipe.seed)
    if parent.description.adapter is None:
        return fresh
    earlier = parent.native_weights()
    stored = set(earlier.meta_tensors)
    return ((name, earlier.read(name) if name in stored else values) for name, values in fresh)


def _inherited_weights(
    resolved: ResolvedRun, parent: StoredModel, names: list[str]
) -> Iterable[tuple[str, Tensor]]:
    """An estimator that the parent lacks is drawn by each layer's own rule."""
    description, before, weights = resolved.description, parent.description.folded, parent.weights()
    if resolved.recipe.training.update_vocab:
        weights = RemappedVocabulary(weights, before.codec, description.codec)
    has_estimator = before.architecture.add_estimator
    wanted = description.architecture if has_estimator else description.architecture.without_estimator
    weights = ResizedWeights(weights, before.architecture, replace(description, architecture=wanted))
    yield from ((name, weights.read(name)) for name in names if name in weights.meta_tensors)
    new = [name for name in names if name not in weights.meta_tensors]
    yield from init_weights(meta_model(description), "uniform", 0, resolved.recipe.seed, new)


def parallelize_model(resolved: ResolvedRun, base: FrozenBase | None) -> tuple[StepRunner, Frozen]:
    """Model on the meta device -> adapters -> recomputation -> splits -> ZeRO's layout, which allocates."""
    training, world, description = resolved.recipe.training, resolved.world, resolved.description
    device, grid = training_device(training, world.local_rank), training.parallel_dims(world.size)
    check_ranks_agree(world, {"the device": device.type}, "set training.device")
    model = NativeModel(description.architecture, *resolved.codec.sizes)
    model.allow_fused_attention = training.self_attn_backend == "flash"
    adapter = description.adapter
    adapter_dropout = apply_adapters(model, adapter.adaptation, training.storage_dtype) if adapter else None
    spare_gradients(model, resolved.recipe)
    _announce(resolved, model, device)
    frozen = _with_base(resolved, model, base, device) if base else {}
    checkpoint_modules(model, training.recomputed(grid.sequence))
    give_memory = partial(allocate, device=device, dtype=training.storage_dtype)
    if grid.is_split:
        # Imported late, because DTensor and the pipeline's engine take a second to load.
        from trainkit.parallel.parallelize import apply_model_parallel

        passes = apply_model_parallel(model, resolved.recipe, world, device, give_memory)
    else:
        layout = apply_data_parallel(
            model, device, [range(world.size)], DataParallelComm(training, world.meter), give_memory
        )
        passes = StepRunner(model, layout, training)
    passes.adapter_dropout = adapter_dropout
    return passes, frozen


def build_objective(resolved: ResolvedRun, runner: StepRunner) -> Objective:
    config, training = resolved.recipe.objective, resolved.recipe.training
    teacher = load_teacher(training, resolved.description, runner.model.device)
    sequence_ranks = runner.sequence.comm if runner.sequence else None
    return objective_class(config.type)(config.options, training, runner.model, teacher, sequence_ranks)


def _with_base(resolved: ResolvedRun, model: NativeModel, base: FrozenBase, device: torch.device) -> Frozen:
    """Each frozen weight is held in the type that it is stored in, so that nothing of the base is rounded."""
    training, adapter = resolved.recipe.training, base.description.adapter
    check_ranks_agree(
        resolved.world, {"the base": adapter and adapter.base_fingerprint}, "give every node the same files"
    )
    sharded = sharded_frozen(model, base.description, training, resolved.world.size)
    for name in sharded:
        model.get_parameter(name).data = base.weights.meta_tensors[name]
    frozen = base.resident(model, sharded, device)
    attach_frozen(model, frozen, training.storage_dtype)
    return frozen


def _announce(resolved: ResolvedRun, model: NativeModel, device: torch.device) -> None:
    recipe, training, ranks = resolved.recipe, resolved.recipe.training, resolved.world.size
    splits = f" ({training.parallel_dims(ranks)})" if training.parallel_dims(ranks).is_split else ""
    where = (
        f"{ranks} {device.type} ranks{splits} at ZeRO stage {training.zero_stage}" if ranks > 1 else device
    )
    fixed, total = fixed_names(model, recipe), sum(each.numel() for each in model.parameters())
    trained = sum(each.numel() for name, each in trainable_meta_tensors(model).items() if name not in fixed)
    what = f"{trained:,} of {total:,} parameters" if trained < total else f"{total:,} parameters"
    what += f" from {training.train_from}" if training.train_from else ""
    logger.info("Training %s on %s in %s, with seed %d", what, where, training.compute_dtype, recipe.seed)
    lineage = resolved.description.lineage
    for notice in [*training.idle_ranks(ranks), *(lineage.notices if lineage else ())]:
        logger.warning("%s", notice)
