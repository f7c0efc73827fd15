"""One rank of a training job: it checks that it agrees with the others, opens the run and trains."""

import logging
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainkit.comm import DistContext, name_ranks
from trainkit.config.loading.resolved import resolved_values
from trainkit.config.recipe import Recipe
from trainkit.config.sections.data import PATH_KEYS
from trainkit.config.sections.distributed import ParallelismConfig, ShardingConfig
from trainkit.config.sections.runtime import HardwareConfig, ProfileConfig
from trainkit.console import logging_to
from trainkit.data.codec.building import write_samples
from trainkit.data.corpus.corpora import Corpora, index_part
from trainkit.resources import usable_cores
from trainkit.runs.folder import RunFolder
from trainkit.storage import write_text
from trainkit.training.run.resolve import ResolvedRun, check_ranks_agree, raise_on_leader, resolve_run

logger = logging.getLogger(__name__)

# A network file system may take this long to show one node what another has written.
_VISIBLE_WITHIN_SECONDS = 5
# A few ranks to a core are a fair way to try a layout out.
_MOST_RANKS_PER_CORE = 4

# Nodes may keep the same files in other places. Their content is compared instead.
_PATH_KEYS = {*PATH_KEYS, "src_vocab", "tgt_vocab", "src_subword_model", "tgt_subword_model", "chat_template"}
_PATH_KEYS |= {"model_path", "cache_dir", "save_data", "log_file", "tensorboard_log_dir", "train_from"}
# Hardware keys may differ from node to node, except for those of the whole job.
_NODE_KEYS = {*HardwareConfig.model_fields, "num_workers", "prefetch_factor"}
_JOB_KEYS = {*ShardingConfig.model_fields, *ParallelismConfig.model_fields, *ProfileConfig.model_fields}
_JOB_KEYS |= {"parallel_mode", "gpu_verbose_level", "torch_compile"}


@dataclass(frozen=True)
class TrainResult:
    """Where a run stands. `best_step` is None without a validation set."""

    model_path: Path
    step: int
    best_step: int | None


def train_rank(recipe: Recipe, world: DistContext) -> TrainResult:
    with open_run(recipe, world) as resolved:
        # For one process, torch loads only now, so that every error before is quick.
        from trainkit.training.build import run_training

        progress = run_training(resolved)
    return TrainResult(resolved.run.path, progress.step, progress.ranking.best_step)


@contextmanager
def open_run(recipe: Recipe, world: DistContext) -> Iterator[ResolvedRun]:
    """Resolves the run for training. Within the block its folder is locked, and its logs are open."""
    run = RunFolder(Path(recipe.training.model_path))
    _check_same_recipe(world, recipe)
    with ExitStack() as stack:
        if world.is_leader:
            run.check_is_ours()
        if world.is_leader and recipe.log_file:
            stack.enter_context(logging_to(Path(recipe.log_file)))
        corpora = _open_corpora(recipe, world)
        if world.is_leader:
            stack.enter_context(run.locked(world.job))
        if world.size == 1 and not world.job:
            stack.enter_context(run.detecting_kills())
        _check_same_folder(world, run)
        if world.size > 1 or world.job:
            stack.enter_context(logging_to(run.log_of(world.rank), awaits_verdict=True))
        resolved = stack.enter_context(resolve_run(recipe, corpora, world, "train"))
        if world.is_leader and (not run.recipe_file.exists() or recipe.overwrite):
            write_samples(recipe, corpora.training, resolved.codec)
        yield resolved


def warn_if_oversubscribed(config: HardwareConfig) -> None:
    """Warns if `train` would start far more CPU ranks than this machine has cores."""
    if config.node_size > _MOST_RANKS_PER_CORE * (cores := usable_cores()):
        logger.warning(
            "training.world_size is %d, so `train` starts %d processes on this machine's %d core(s). To"
            " train here, set world_size to %d or less. For several machines, list each one's ranks in"
            " training.gpu_ranks, or use torchrun",
            *(config.world_size, config.node_size, cores, cores),
        )


def _open_corpora(recipe: Recipe, world: DistContext) -> Corpora:
    if world.size > 1:
        # All ranks divide the indexing. Where nodes do not share a cache, each then indexes the rest.
        for ranks in dict.fromkeys([tuple(range(world.size)), tuple(world.node_ranks)]):
            index_part(recipe, ranks.index(world.rank), len(ranks))
            world.control.barrier()
    corpora = Corpora.open(recipe)
    texts = {
        f"corpus {each.name}": f"{len(each):,} lines with the fingerprint {each.fingerprint[:12]}"
        for each in [*corpora.training, *corpora.validation]
    }
    check_ranks_agree(world, texts, "give every node the same files")
    return corpora


def _check_same_recipe(world: DistContext, recipe: Recipe) -> None:
    values = resolved_values(recipe)
    shared = {key: each for key, each in values["training"].items() if key not in _NODE_KEYS}
    values["training"] = shared | recipe.training.model_dump(include=_JOB_KEYS)
    check_ranks_agree(world, _without_paths(values), "start every node with the same recipe")


def _without_paths(values: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_paths(value) if isinstance(value, dict) else value
        for key, value in values.items()
        if isinstance(value, dict) or key not in _PATH_KEYS
    }


def _check_same_folder(world: DistContext, run: RunFolder) -> None:
    """The leader, which holds the lock, writes a marker file that every other rank must see."""
    if world.size == 1:
        return
    marker = run.path / f".{world.control.from_leader(secrets.token_hex(8))}.tmp"
    if world.is_leader:
        write_text(marker, "")
    world.control.barrier()
    deadline = time.monotonic() + _VISIBLE_WITHIN_SECONDS
    while not marker.exists() and time.monotonic() < deadline:
        time.sleep(0.1)
    views = world.control.gather([marker.exists(), str(run.path)])
    if world.is_leader:
        with suppress(OSError):
            marker.unlink()
    if odd := [rank for rank, (found, _) in enumerate(views) if not found]:
        mismatch = (
            f"{views[odd[0]][1]} is not the folder that rank 0 on {world.hosts[0]} sees as {views[0][1]}"
        )
        hint = "put training.model_path on a file system that all nodes share"
        raise_on_leader(world, f"{name_ranks(odd, world.hosts)}: {mismatch}; {hint}")
