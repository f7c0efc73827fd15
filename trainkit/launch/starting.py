"""Decides what this process is: a whole run, a rank that a launcher started, or a launcher itself."""

import logging
import os
from contextlib import AbstractContextManager

from trainkit.config.launcher import Place, given_place
from trainkit.config.recipe import Recipe
from trainkit.config.training import TrainingConfig
from trainkit.errors import UserError
from trainkit.peers import Team
from trainkit.training.rank import TrainResult, train_rank

logger = logging.getLogger(__name__)


def start(recipe: Recipe) -> TrainResult:
    config, place = recipe.training, given_place()
    # With `elastic`, each task of srun or mpirun is a node. torchrun is an elastic agent itself.
    if place and (place.launcher == "torchrun" or not config.elastic):
        with joined_to(recipe, place) as team:
            return train_rank(recipe, team)
    recipe.fit.require(config.world_size)
    if config.world_size == 1 and not config.elastic:
        _check_devices(config)
        return train_rank(recipe, Team())
    hush_torch()
    _check_devices(config)
    from trainkit.launch.agent import launch

    return launch(recipe)


def hush_torch() -> None:
    """Each lost connection would print pages of C++ frames. Call it before torch loads."""
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    logging.getLogger("torch.distributed.elastic.rendezvous.dynamic_rendezvous").setLevel(logging.ERROR)


def _check_devices(config: TrainingConfig) -> None:
    """A missing device should not wait for a tokenizer's training."""
    if config.gpu_ranks or config.device != "auto" or config.node_size > 1:
        from trainkit.model.placement import require_devices
        from trainkit.training.placing import training_device

        require_devices(training_device(config), config.node_size)


def joined_to(recipe: Recipe, place: Place) -> AbstractContextManager[Team]:
    """The team of the ranks that a launcher has started."""
    config = recipe.training
    if config.given("world_size") and config.world_size != place.size and not config.elastic:
        counts = (
            f"{place.launcher} started {place.size} ranks, but training.world_size is {config.world_size}"
        )
        raise UserError(f"{counts}; make them equal, or leave world_size out")
    recipe.fit.require(place.size)
    if config.gpu_ranks:
        logger.warning("training.gpu_ranks has no effect under %s, which numbers the ranks", place.launcher)
    if config.elastic:
        logger.warning("training.elastic has no effect under torchrun; use its --nnodes and --max-restarts")
    hush_torch()
    from trainkit.parallel.joining import Terms, joined

    return joined(place, config, Terms(config.timeout))
