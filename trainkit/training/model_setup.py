"""Builds a rank's shard of the model on its device, with its weights and training state."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.adapters.apply import apply_adapters, init_adapter_weights
from trainkit.adapters.frozen import (
    Frozen,
    FrozenLoaders,
    attach_frozen,
    frozen_names,
    is_quantized,
    trainable_meta_tensors,
)
from trainkit.checkpoint.state import TrainingState
from trainkit.checkpoint.tensors import remove, temp_path
from trainkit.config.checks.backend import changed_rates
from trainkit.config.checks.model import frozen_modules
from trainkit.config.recipe import Recipe
from trainkit.config.sections.training import TrainingConfig
from trainkit.formats.description import ModelDescription
from trainkit.formats.eole.weights import read_optimizer_state
from trainkit.formats.opening import StoredModel, base_weights
from trainkit.formats.tensor_files import write_streamed
from trainkit.formats.weights import ResizedWeights, Weights, build_model, held_weight, meta_model
from trainkit.kernels.device import adapter_of, allocate, training_device
from trainkit.kernels.linear import matmul_nt
from trainkit.kernels.quantized import QuantizedWeight
from trainkit.models.base import Model
from trainkit.models.transformer import NativeModel, init_weights
from trainkit.optim.muon import MatrixWork
from trainkit.optim.optimizer import Optimizer, WeightAverage
from trainkit.parallel.activation_checkpoint import checkpoint_modules
from trainkit.parallel.data.apply import apply_data_parallel
from trainkit.parallel.data.comm import DataParallelComm
from trainkit.parallel.expert import ExpertParallel
from trainkit.parallel.step_runner import StepRunner
from trainkit.runs.folder import OPTIMIZER_FILE, STATE_FOLDER, RunFolder
from trainkit.specs.backend import TransformersSpec
from trainkit.specs.experts import active_share
from trainkit.specs.modules import GENERATOR, fixed_weights
from trainkit.storage import writing
from trainkit.training.backend_runner import BackendRunner
from trainkit.training.embeddings import RemappedVocabulary, pretrained_rows
from trainkit.training.run.resolve import ResolvedRun, check_ranks_agree

logger = logging.getLogger(__name__)

# The groups of a checkpoint's tensors that a new run takes, by `reset_optim`.
_KEPT_GROUPS = {
    "none": ("weights", "optimizer", "average"),
    "states": ("weights", "average"),
    "keep_states": ("weights", "optimizer"),
}


@dataclass(frozen=True)
class FrozenBase:
    """An adapter's base model. `description` is the run's, with the base's name and fingerprint added."""

    weights: Weights
    description: ModelDescription
    stored: StoredModel
    fingerprint: str

    @classmethod
    def open(cls, resolved: ResolvedRun) -> "FrozenBase":
        description, parent = resolved.description, resolved.init_from.parent
        assert parent and description.adapter
        stored = parent.base() if parent.description.adapter else parent
        weights, fingerprint = base_weights(stored, description, parent.name)
        adapter = replace(description.adapter, base=stored.name, base_fingerprint=fingerprint)
        return cls(weights, replace(description, adapter=adapter), stored, fingerprint)

    def keep_in(self, run: RunFolder) -> None:
        """Copies a base that is another run's checkpoint, since that run may prune it."""
        if self.stored.step_folder:
            run.keep_base(self.stored.folder, self.fingerprint)

    def loaders(self, model: Model, resolved: ResolvedRun, device: torch.device) -> FrozenLoaders:
        """For the frozen weights that ZeRO does not shard.

        Each matrix keeps the dtype that it is stored in, so that nothing of the base is rounded.
        """
        assert self.description.adapter
        training, adaptation = resolved.recipe.training, self.description.adapter.adaptation
        check_ranks_agree(resolved.world, {"the base": self.fingerprint}, "give every node the same files")

        def cast_once(name: str, weight: Any) -> Any:
            is_cast = name in model.uncast and isinstance(weight, Tensor)
            return weight.to(training.storage_dtype) if is_cast else weight

        def load(name: str) -> Tensor | QuantizedWeight:
            return cast_once(name, held_weight(self.weights, name, adaptation, device))

        for name in _frozen_matrices(model, self.description):
            model.get_parameter(name).data = cast_once(name, self.weights.meta_tensors[name])
        sharded = set(sharded_frozen(model, self.description, training, resolved.world.size))
        return {name: partial(load, name) for name in frozen_names(model) if name not in sharded}

    def attach(self, model: Model, loaders: FrozenLoaders, dtype: torch.dtype) -> Frozen:
        """Loads all of them into the model, one at a time, and returns them."""
        assert self.description.adapter
        adaptation, frozen = (
            self.description.adapter.adaptation,
            {name: load() for name, load in loaders.items()},
        )
        if packed := [each for each in frozen.values() if isinstance(each, QuantizedWeight)]:
            bits = 8 * sum(each.nbytes for each in packed) / sum(each.shape.numel() for each in packed)
            done = f"Quantized {len(packed)} layers to {adaptation.quant_type}"
            done = done if adaptation.quantized else f"{len(packed)} layers of the base stay quantized"
            logger.info("%s: %.2f bits per weight", done, bits)
        attach_frozen(model, frozen, dtype)
        return frozen


def parallelize_model(resolved: ResolvedRun, base: FrozenBase | None) -> tuple[StepRunner, Frozen]:
    """Builds the model on the meta device, and returns its runner and its replicated frozen weights.

    The order is: adapters, experts, activation checkpointing, model parallelism, and ZeRO, which allocates.
    """
    training, world, description = resolved.recipe.training, resolved.world, resolved.description
    device, dims = training_device(training, world.local_rank), training.parallel_dims(world.size)
    check_ranks_agree(world, {"the device": device.type}, "set training.device")
    on_backend = description.architecture if isinstance(description.architecture, TransformersSpec) else None
    model = build_model(description, changed_rates(training, on_backend) if on_backend else None)
    model.allow_fused_attention = training.self_attn_backend == "flash"
    adapter = description.adapter
    adapter_dropout = apply_adapters(model, adapter.adaptation, training.storage_dtype) if adapter else None
    disable_fixed_gradients(model, resolved.recipe)
    _log_start(resolved, model, device)
    experts = ExpertParallel(model, training, world, device) if training.expert_parallel_size > 1 else None
    loaders = base.loaders(model, resolved, device) if base else {}
    frozen: Frozen = {}
    if base and dims.holders == dims.ranks:  # Otherwise each rank loads only its part of the base.
        frozen, loaders = base.attach(model, loaders, training.storage_dtype), {}
    checkpoint_modules(model, training.checkpointed_parts(dims.sequence))
    materialize = partial(allocate, device=device, dtype=training.storage_dtype)
    if dims.is_split:
        # Imported late, because DTensor and torch's pipelining take a second to load.
        from trainkit.parallel.parallelize import apply_model_parallel

        assert isinstance(model, NativeModel)
        runner = apply_model_parallel(model, resolved.recipe, world, device, materialize, loaders, experts)
    else:
        layout = apply_data_parallel(
            model,
            device,
            [range(world.size)],
            DataParallelComm(training, world.meter),
            materialize,
            experts=experts,
        )
        runner = StepRunner(model, layout, training)
        if on_backend and on_backend.probed:
            needs = resolved.recipe.objective.needs
            group = 2 if needs.has_twins or needs.reading in ("preferences", "rankings") else 1
            runner = BackendRunner(
                model, layout, training, batching=on_backend.probed.batching, comm=world.control, group=group
            )
    runner.adapter_dropout = adapter_dropout
    return runner, frozen


def _log_start(resolved: ResolvedRun, model: Model, device: torch.device) -> None:
    recipe, training, ranks = resolved.recipe, resolved.recipe.training, resolved.world.size
    mesh = f" ({dims})" if (dims := training.parallel_dims(ranks)).is_split else ""
    mesh += f" in expert-parallel groups of {size}" if (size := training.expert_parallel_size) > 1 else ""
    where = (
        f"{ranks} {device.type} ranks{mesh} at ZeRO stage {training.zero_stage}" if ranks > 1 else str(device)
    )
    where += f" ({adapter})" if (adapter := adapter_of(device)) else ""
    total, trained = count_parameters(model, recipe)
    what = f"{trained:,} of {total:,} parameters" if trained < total else f"{total:,} parameters"
    what += f" ({active:,} active)" if (active := active_parameters(model)) < total else ""
    what += f" from {training.train_from}" if training.train_from else ""
    what += " with transformers" * (training.backend == "transformers")
    logger.info("Training %s on %s in %s, with seed %d", what, where, training.compute_dtype, recipe.seed)
    for notice in [*training.idle_ranks(ranks), *resolved.notices]:
        logger.warning("%s", notice)


def count_parameters(model: Model, recipe: Recipe) -> tuple[int, int]:
    """The full model's number of parameters, and how many of them are trained."""
    fixed = fixed_names(model, recipe)
    trained = sum(each.numel() for name, each in trainable_meta_tensors(model).items() if name not in fixed)
    return sum(each.numel() for each in model.parameters()), trained


def active_parameters(model: Model) -> int:
    """Those of the full model that a token uses: all but the experts that it skips."""
    parameters = model.named_parameters()
    return round(sum(each.numel() * active_share(model.architecture, name) for name, each in parameters))


def fixed_names(model: Model, recipe: Recipe) -> frozenset[str]:
    """The full model's parameters that the recipe freezes. Empty with an adapter, which skips those."""
    paths = [] if recipe.training.adapts else frozen_modules(recipe.model, recipe.training)
    fixed = {parameter for path in paths for parameter in model.get_submodule(path).parameters()}
    buffers = set() if recipe.training.adapts else {*fixed_weights(model.architecture), *model.constants}
    if model.architecture.add_score and not recipe.training.adapts:  # No loss reaches the output layer.
        ties = model.architecture.share_decoder_embeddings
        buffers |= {f"{GENERATOR}.bias"} | (set() if ties else {f"{GENERATOR}.weight"})
    return frozenset(name for name, each in model.named_parameters() if each in fixed or name in buffers)


def disable_fixed_gradients(model: Model, recipe: Recipe) -> None:
    """Does nothing in a pipeline, whose schedule needs a backward pass from every stage."""
    if recipe.training.pipeline_parallel_size == 1:
        for name in fixed_names(model, recipe):
            model.get_parameter(name).requires_grad_(False)


def sharded_frozen(
    model: nn.Module, description: ModelDescription, training: TrainingConfig, ranks: int
) -> list[str]:
    """The frozen weights that stay parameters, for ZeRO stage 3 to shard: the unquantized matrices."""
    is_sharded = training.zero_stage == 3 and training.shards(training.parallel_dims(ranks).holders) > 1
    return _frozen_matrices(model, description) if is_sharded else []


def _frozen_matrices(model: nn.Module, description: ModelDescription) -> list[str]:
    """Those of an adapter's base that are not quantized."""
    if description.adapter is None:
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
    resolved: ResolvedRun, runner: StepRunner, base: FrozenBase | None, frozen: Frozen
) -> TrainingState:
    """Initializes the weights, builds the optimizer, and restores any saved state."""
    training, layout = resolved.recipe.training, runner.layout
    # Under another vocabulary, the tensors of `train_from`'s state have other rows.
    restores_parent = resolved.init_from.state and not training.update_vocab
    layout.fixed = fixed_names(meta_model(resolved.description), resolved.recipe)
    if base:
        for name in (each for each in layout.local if each not in layout.trained):
            layout.fill(name, base.weights.read(name))
    if not (resolved.saved or restores_parent):
        for name, values in _initial_weights(resolved, base, list(layout.trained)):
            layout.fill(name, values)
    average = WeightAverage(layout.trained, training.average_decay, training.average_every)
    dtype = torch.bfloat16 if training.compute_dtype == "bf16" else torch.float32
    work = MatrixWork(layout.matrices(), matmul_nt, dtype)
    optimizer = Optimizer(layout.stepped, training, training.lora_plus_ratio, work)
    keeps_first = resolved.recipe.objective.needs.reference == "weights"
    reference = {name: each.detach().clone() for name, each in layout.trained.items() if keeps_first}
    state = TrainingState(runner.model, layout, optimizer, average, frozen, reference)
    if resolved.saved:
        state.restore(resolved.saved.path / STATE_FOLDER)
    elif restores_parent:
        _restore_parent(resolved, state)
    return state


def _initial_weights(
    resolved: ResolvedRun, base: FrozenBase | None, names: list[str]
) -> Iterable[tuple[str, Tensor]]:
    recipe, description, parent = resolved.recipe, resolved.description, resolved.init_from.parent
    if parent is None:
        rule = recipe.training.param_init_method, recipe.training.param_init, recipe.seed
        rows = pretrained_rows(recipe.training, description)
        random = init_weights(meta_model(description), *rule, names)
        return ((name, each.index_copy_(0, *rows[name]) if name in rows else each) for name, each in random)
    if base is None:
        return _inherited_weights(resolved, parent, names)
    assert description.adapter
    adaptation = description.adapter.adaptation
    fresh = init_adapter_weights(meta_model(description), adaptation, names, base.weights.read, recipe.seed)
    if parent.description.adapter is None:
        return fresh
    earlier = parent.native_weights()
    stored = set(earlier.meta_tensors)
    return ((name, earlier.read(name) if name in stored else values) for name, values in fresh)


def _inherited_weights(
    resolved: ResolvedRun, parent: StoredModel, names: list[str]
) -> Iterable[tuple[str, Tensor]]:
    """The parent's weights. An estimator that it lacks gets each layer's default initialization."""
    description, before, weights = resolved.description, parent.description.folded, parent.weights()
    if resolved.recipe.training.update_vocab:
        weights = RemappedVocabulary(weights, before.codec, description.codec)
    has_estimator = before.architecture.add_estimator and description.architecture.add_estimator
    wanted = description.architecture.model_copy(update={"add_estimator": has_estimator})
    weights = ResizedWeights(weights, before.architecture, replace(description, architecture=wanted))
    yield from ((name, weights.read(name)) for name in names if name in weights.meta_tensors)
    new = [name for name in names if name not in weights.meta_tensors]
    yield from init_weights(meta_model(description), "uniform", 0, resolved.recipe.seed, new)


def _restore_parent(resolved: ResolvedRun, state: TrainingState) -> None:
    """Restores `train_from`'s training state. eole's goes through a temporary native checkpoint."""
    parent, saved, comm = resolved.init_from.parent, resolved.init_from.state, resolved.world.control
    assert parent and saved
    groups = _KEPT_GROUPS[resolved.recipe.training.reset_optim]
    if parent.eole is None:
        state.restore(saved.path / STATE_FOLDER, groups)
        return
    folder = temp_path(resolved.run.path / "eole_state")
    try:
        if comm.is_leader:
            _convert_eole_state(parent, folder)
        comm.barrier()
        state.restore(folder, groups)
        comm.barrier()
    finally:
        if comm.is_leader:
            remove(folder)


def _convert_eole_state(parent: StoredModel, folder: Path) -> None:
    assert parent.eole
    weights, state = parent.weights(), read_optimizer_state(parent.eole)
    if state.loss:
        logger.warning(
            "The optimizer moments in %s are not carried over: %s", parent.folder / OPTIMIZER_FILE, state.loss
        )
    meta_tensors = {f"weights.{name}": each for name, each in weights.meta_tensors.items()}
    meta_tensors |= {
        f"optimizer.{key}": each.to("meta", torch.float32) for key, each in state.tensors.items()
    }
    tensors = chain(
        map(weights.read, weights.meta_tensors), (each.float() for each in state.tensors.values())
    )
    folder.mkdir()
    with writing(folder.parent, folder):
        write_streamed(folder / "state.safetensors", meta_tensors, tensors)
