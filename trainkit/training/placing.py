"""Builds a rank's part of the model on its device, in the one order in which all features combine."""

import logging
from functools import partial

import torch

from trainkit.adapters.adapting import Frozen, adapt, attach, trained_outlines
from trainkit.config.training import TrainingConfig
from trainkit.model.placement import allocate, pick_device
from trainkit.model.transformer import Transformer
from trainkit.parallel.arranging import arrange
from trainkit.parallel.passes import Passes
from trainkit.parallel.recompute import recompute_parts
from trainkit.parallel.wire import Wire
from trainkit.training.agreement import require_same
from trainkit.training.first_state import Base, sharded_frozen
from trainkit.training.freezing import fixed_names, spare_gradients
from trainkit.training.preparation import Setup
from trainkit.training.prior_loading import load_prior

logger = logging.getLogger(__name__)


def training_device(config: TrainingConfig, local_rank: int = 0) -> torch.device:
    return pick_device(config.device, config.gpu_ranks, index=local_rank, mend="training.device=cpu")


def laid_out(setup: Setup, base: Base | None) -> tuple[Passes, Frozen]:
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
