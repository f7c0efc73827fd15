"""Checks that all ranks see the same recipe, run folder and data, and names those that do not."""

import json
import secrets
import time
from collections import Counter
from contextlib import suppress
from typing import Any

from trainkit.config.data import PATH_KEYS
from trainkit.config.distributed import ShardingConfig
from trainkit.config.profiling import ProfileConfig
from trainkit.config.recipe import Recipe
from trainkit.config.resolved import differences, resolved_values
from trainkit.config.running import HardwareConfig
from trainkit.config.splits import ParallelismConfig
from trainkit.errors import UserError
from trainkit.peers import DistContext, name_ranks
from trainkit.runs.folder import RunFolder
from trainkit.storage import write_text

# A network file system may take this long to show one node what another has written.
_VISIBLE_WITHIN_SECONDS = 5

# Nodes may keep the same files in other places. Their content is compared instead.
_PATH_KEYS = {*PATH_KEYS, "src_vocab", "tgt_vocab", "src_subword_model", "tgt_subword_model"}
_PATH_KEYS |= {
    "model_path",
    "cache_dir",
    "save_data",
    "log_file",
    "tensorboard_log_dir",
    "train_from",
    "chat_template",
}
_NODE_KEYS = {*HardwareConfig.model_fields, "num_workers", "prefetch_factor"}
_JOB_KEYS = {
    *ShardingConfig.model_fields,
    *ParallelismConfig.model_fields,
    "parallel_mode",
    "gpu_verbose_level",
}
_JOB_KEYS |= {*ProfileConfig.model_fields, "torch_compile"}


def check_ranks_agree(world: DistContext, facts: dict[str, Any], hint: str) -> None:
    """What most ranks see is taken for right, and in a tie what rank 0 sees."""
    seen = [json.dumps(each) for each in world.control.gather(facts)]
    usual = Counter(seen).most_common(1)[0][0]
    if odd := [rank for rank, each in enumerate(seen) if each != usual]:
        key, right, wrong = next(
            differences(json.loads(usual), json.loads(seen[odd[0]])),
            ("the order of corpora", "another", "one"),
        )
        other = name_ranks([seen.index(usual)], world.hosts)
        _refuse(
            world, f"{name_ranks(odd, world.hosts)}: {key} is {wrong}, but on {other} it is {right}; {hint}"
        )


def check_ranks_share_recipe(world: DistContext, recipe: Recipe) -> None:
    values, training = resolved_values(recipe), recipe.training
    together = training.model_dump(include=_JOB_KEYS)
    values["training"] = {
        key: each for key, each in values["training"].items() if key not in _NODE_KEYS
    } | together
    check_ranks_agree(world, _without_paths(values), "start every node with the same recipe")


def _without_paths(values: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_paths(value) if isinstance(value, dict) else value
        for key, value in values.items()
        if isinstance(value, dict) or key not in _PATH_KEYS
    }


def check_ranks_share_folder(world: DistContext, run: RunFolder) -> None:
    """The leader, which holds the lock, leaves a mark that the others must find."""
    if world.size == 1:
        return
    mark = run.path / f".{world.control.from_leader(secrets.token_hex(8))}.tmp"
    if world.is_leader:
        write_text(mark, "")
    world.control.barrier()
    deadline = time.monotonic() + _VISIBLE_WITHIN_SECONDS
    while not mark.exists() and time.monotonic() < deadline:
        time.sleep(0.1)
    views = world.control.gather([mark.exists(), str(run.path)])
    if world.is_leader:
        with suppress(OSError):
            mark.unlink()
    if odd := [rank for rank, (found, _) in enumerate(views) if not found]:
        mismatch = (
            f"{views[odd[0]][1]} is not the folder that rank 0 on {world.hosts[0]} sees as {views[0][1]}"
        )
        hint = "put training.model_path on a file system that all nodes share"
        _refuse(world, f"{name_ranks(odd, world.hosts)}: {mismatch}; {hint}")


def _refuse(world: DistContext, message: str) -> None:
    """The leader speaks for all. Its error ends the ranks that wait here."""
    if world.is_leader:
        raise UserError(message)
    world.control.barrier()
