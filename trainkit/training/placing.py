"""Builds a rank's part of the model on its device, in the one order in which all features combine."""

import logging
from functools import partial

import torch

from trainkit.adapters.adapting import Frozen, apply_adapters, attach_frozen, trainable_meta_tensors
from trainkit.config.training import TrainingConfig
from trainkit.model.placement import allocate, pick_device
from trainkit.model.transformer import NativeModel
from trainkit.parallel.arranging import apply_data_parallel
from trainkit.parallel.passes import StepRunner
from trainkit.parallel.recompute import checkpoint_modules
from trainkit.parallel.wire import DataParallelComm
from trainkit.training.agreement import check_ranks_agree
from trainkit.training.first_state import FrozenBase, sharded_frozen
from trainkit.training.freezing import fixed_names, spare_gradients
from trainkit.training.preparation import ResolvedRun
from trainkit.training.prior_loading import load_teacher

logger = logging.getLogger(__name__)


def training_device(config: TrainingConfig, local_rank: int = 0) -> torch.device:
    return pick_device(config.device, config.gpu_ranks, index=local_rank, hint="training.device=cpu")


def parallelize_model(resolved: ResolvedRun, base: FrozenBase | None) -> tuple[StepRunner, Frozen]:
    """Model on the meta device -> adapters -> recomputation -> splits -> ZeRO's layout, which allocates."""
    training, world, description = resolved.recipe.training, resolved.world, resolved.description
    device, grid = training_device(training, world.local_rank), training.grid(world.size)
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
        from trainkit.parallel.splitting import apply_model_parallel

        passes = apply_model_parallel(model, resolved.recipe, world, device, give_memory)
    else:
        layout = apply_data_parallel(
            model, device, [range(world.size)], DataParallelComm(training, world.meter), give_memory
        )
        passes = StepRunner(model, layout, training)
    passes.adapter_dropout = adapter_dropout
    passes.teacher = load_teacher(training, description, device)
    return passes, frozen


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
    splits = f" ({training.grid(ranks)})" if training.grid(ranks).is_split else ""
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
