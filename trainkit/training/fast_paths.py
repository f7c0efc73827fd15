"""Takes the fast paths that a run's device has, and says which of the recipe's it lacks."""

import logging

import torch

from trainkit.config.training import TrainingConfig
from trainkit.model.fusion import why_not_compiled
from trainkit.model.placement import has_bf16_units, has_tf32_units
from trainkit.model.products import limit_onednn_caches
from trainkit.parallel.heap import keep_freed_blocks
from trainkit.peers import DistContext, name_ranks

logger = logging.getLogger(__name__)


def tune_for_device(config: TrainingConfig, device: torch.device, world: DistContext) -> bool:
    """Returns whether the blocks are compiled. All ranks call it."""
    if device.type == "cpu" and config.shards(config.grid(world.size).holders) == 1:
        keep_freed_blocks()
    if device.type == "cpu" and config.compute_dtype != "fp32":
        limit_onednn_caches()  # torch itself sends 16-bit products there.
    if config.compute_dtype == "bf16" and not has_bf16_units(device):
        logger.warning("This %s has no bf16 matrix units, so fp32 would be faster", device.type.upper())
    if config.allow_tf32 and config.compute_dtype == "fp32" and not has_tf32_units(device):
        logger.warning("training.allow_tf32 has no effect: this %s has no TF32 units", device.type.upper())
    return config.torch_compile and _all_can_compile(device, world)


def _all_can_compile(device: torch.device, world: DistContext) -> bool:
    """All ranks or none: copies of a tensor split's activations must round alike."""
    logger.info("Compiling, which makes the first step slow unless torch has cached the kernels")
    obstacles = world.control.gather(why_not_compiled(device))
    if lacking := [rank for rank, each in enumerate(obstacles) if each]:
        where = f" on {name_ranks(lacking, world.hosts)}" if world.size > 1 else ""
        reason = obstacles[lacking[0]]
        logger.warning("Training goes on without torch_compile, which cannot work%s: %s", where, reason)
    return not lacking
