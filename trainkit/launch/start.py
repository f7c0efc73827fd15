"""Decides what this process is: a single-process run, a rank that a launcher started, or a launcher."""

import logging
import os
from contextlib import AbstractContextManager

from trainkit.comm import DistContext
from trainkit.config.launcher import RankEnv, rank_env
from trainkit.config.recipe import Recipe
from trainkit.config.sections.training import TrainingConfig
from trainkit.errors import UserError
from trainkit.training.rank import TrainResult, train_rank, warn_if_oversubscribed

logger = logging.getLogger(__name__)


def start(recipe: Recipe) -> TrainResult:
    config, place = recipe.training, rank_env()
    # With `elastic`, each task of srun or mpirun is a node. torchrun is an elastic agent itself.
    if place and (place.launcher == "torchrun" or not config.elastic):
        with join_job(recipe, place) as world:
            return train_rank(recipe, world)
    recipe.fit.check(config.world_size)
    if config.world_size == 1 and not config.elastic:
        _check_devices(config)
        return train_rank(recipe, DistContext())
    silence_torch_logs()
    _check_devices(config)
    from trainkit.launch.agent import launch

    return launch(recipe)


def silence_torch_logs() -> None:
    """Each lost connection would print pages of C++ frames. Call it before torch loads."""
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    logging.getLogger("torch.distributed.elastic.rendezvous.dynamic_rendezvous").setLevel(logging.ERROR)


def _check_devices(config: TrainingConfig) -> None:
    """Reports a missing device before any time is spent on a tokenizer."""
    if config.gpu_ranks or config.device != "auto" or config.node_size > 1:
        from trainkit.kernels.device import check_device_count, training_device

        check_device_count(device := training_device(config), config.node_size)
        if device.type == "cpu":
            warn_if_oversubscribed(config)


def join_job(recipe: Recipe, place: RankEnv) -> AbstractContextManager[DistContext]:
    """Joins the process group of the ranks that torchrun, srun or mpirun has started."""
    config = recipe.training
    if config.given("world_size") and config.world_size != place.size and not config.elastic:
        counts = (
            f"{place.launcher} started {place.size} ranks, but training.world_size is {config.world_size}"
        )
        raise UserError(f"{counts}; make them equal, or leave world_size out")
    recipe.fit.check(place.size)
    if config.gpu_ranks:
        logger.warning("training.gpu_ranks has no effect under %s, which numbers the ranks", place.launcher)
    if config.elastic:
        logger.warning("training.elastic has no effect under torchrun; use its --nnodes and --max-restarts")
    silence_torch_logs()
    from trainkit.parallel.group.init import JoinOptions, distributed_job

    return distributed_job(place, config, JoinOptions(config.timeout))
