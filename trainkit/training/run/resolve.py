"""Settles what a run is, and where it starts, before any tensor exists."""

import json
import secrets
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from typing import Any

from trainkit.comm import DataRank, DistContext, name_ranks
from trainkit.config.loading.document import read_file
from trainkit.config.loading.resolved import differences, resolved_values
from trainkit.config.recipe import Recipe
from trainkit.config.sections.data import PATH_KEYS
from trainkit.config.sections.distributed import ParallelismConfig, ShardingConfig
from trainkit.config.sections.runtime import HardwareConfig, ProfileConfig
from trainkit.data.codec.base import TextCodec
from trainkit.data.codec.building import build_subword_models, build_vocabularies, discard_outdated
from trainkit.data.corpus.corpora import Corpora
from trainkit.errors import UserError
from trainkit.formats.description import ModelDescription
from trainkit.runs.folder import RunFolder, SavedStep
from trainkit.runs.manifest import DEFAULTS, Manifest
from trainkit.seeds import derive_seed, draw_seed
from trainkit.storage import write_text
from trainkit.training.run.init_from import InitFrom
from trainkit.training.run.resume import check_same_data, check_same_model, check_same_tokenizer
from trainkit.training.teacher import with_pinned_teacher

# Checks that all ranks see the same recipe, run folder and data, and names those that do not.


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


# Settles what `compute_dtype: auto` stands for.


def with_compute_dtype(recipe: Recipe, saved: SavedStep | None, world: DistContext) -> Recipe:
    """A run keeps the type that it began in, on any device. All ranks call it."""
    training = recipe.training
    if training.compute_dtype != "auto":
        return recipe
    if saved:
        chosen = saved.manifest.recipe["training"]["compute_dtype"]
    else:
        is_possible = training.device != "cpu" and _has_bf16_gpu(recipe, world.local_rank)
        chosen = "bf16" if all(world.control.gather(is_possible)) else "fp32"
    return recipe.model_copy(update={"training": training.model_copy(update={"compute_dtype": chosen})})


def _has_bf16_gpu(recipe: Recipe, local_rank: int) -> bool:
    # Imported late, so that a run on the CPU still finds its errors before torch loads.
    from trainkit.kernels.device import has_bf16_units, training_device

    device = training_device(recipe.training, local_rank)
    return device.type != "cpu" and has_bf16_units(device)


@dataclass(frozen=True)
class ResolvedRun:
    """`recipe` has a seed and a step size. `saved` is the checkpoint to resume from.

    `accum_count` is what that size was worked out from, or None if the recipe gives the size itself.
    """

    recipe: Recipe
    run: RunFolder
    corpora: Corpora
    description: ModelDescription
    init_from: InitFrom
    saved: SavedStep | None
    world: DistContext
    accum_count: list[int] | None

    @property
    def codec(self) -> TextCodec:
        return self.description.codec

    @property
    def defaults(self) -> int:
        return self.saved.manifest.defaults if self.saved else DEFAULTS

    @property
    def data_rank(self) -> DataRank:
        """This rank's place among those to whom micro-batches are dealt."""
        grid = self.recipe.training.grid(self.world.size)
        return DataRank(grid.places()[self.world.rank]["data"], grid.data)


def prepare(recipe: Recipe, run: RunFolder, corpora: Corpora, world: DistContext) -> ResolvedRun:
    """The leader picks the checkpoint and the seed, and builds what the tokenizer lacks. The rest follow."""
    training = recipe.training
    seed, step = world.control.from_leader(world.is_leader and _lead(recipe, run, corpora))
    saved = SavedStep(run.step_folder(step), Manifest.read(run.step_folder(step))) if step else None
    recipe = with_step_size(recipe.model_copy(update={"seed": seed}), saved, _full_size(recipe, world))
    recipe = with_pinned_teacher(recipe)
    init_from = InitFrom.of(recipe, saved)
    codec, today = init_from.codec(recipe), world.control.from_leader(date.today().isoformat())
    if codec.chat and codec.chat.uses_date and not recipe.chat_date:
        recipe = recipe.model_copy(
            update={"chat_date": (saved and saved.manifest.recipe.get("chat_date")) or today}
        )
        codec = init_from.codec(recipe)
    if saved and world.is_leader:
        check_same_tokenizer(recipe, codec, saved)
    check_ranks_agree(
        world,
        {
            "the tokenizer's fingerprint": codec.fingerprint,
            "the chat template's": codec.chat and derive_seed(str(codec.chat.tokenizer.chat_template)),
        },
        "give every node the same files",
    )
    init_from.suit(recipe, corpora, codec, saved)
    markers = world.control.from_leader(
        world.is_leader and init_from.untrained_markers(recipe, codec, corpora)
    )
    init_from = replace(init_from, markers=tuple(markers))
    description = init_from.describe(recipe, codec, corpora)
    return ResolvedRun(
        with_compute_dtype(recipe, saved, world),
        run,
        corpora,
        description,
        init_from,
        saved,
        world,
        None if training.micro_batches_per_step else training.accum_count,
    )


def _lead(recipe: Recipe, run: RunFolder, corpora: Corpora) -> tuple[int, int | None]:
    """Refuses a recipe that does not fit the run's checkpoint. Returns the seed, and its step."""
    saved = run.newest_sound_step()
    recipe = with_seed(recipe, run, saved)
    if saved:
        check_same_model(recipe, saved)
        check_same_data(recipe, corpora, saved)
    discard_outdated(recipe, corpora.training)
    build_subword_models(recipe, corpora.training)
    build_vocabularies(recipe, corpora.training)
    return recipe.seed, saved.manifest.step if saved else None


def _full_size(recipe: Recipe, world: DistContext) -> int:
    """An elastic job's updates must not depend on how many nodes happen to be there at first."""
    return recipe.training.world_size if recipe.training.elastic else world.size


def with_step_size(recipe: Recipe, saved: SavedStep | None, ranks: int) -> Recipe:
    """`accum_count` is for each data-parallel rank. The size that it first gave holds until it is edited."""
    training = recipe.training
    if training.micro_batches_per_step:
        return recipe
    sizes = [count * training.grid(ranks).data for count in training.accum_count]
    if saved and saved.manifest.fingerprints["accum_count"] == training.accum_count:
        sizes = saved.manifest.recipe["training"]["micro_batches_per_step"]
    return recipe.model_copy(
        update={"training": training.model_copy(update={"micro_batches_per_step": sizes})}
    )


def with_seed(recipe: Recipe, run: RunFolder, saved: SavedStep | None = None) -> Recipe:
    """A recipe without a seed takes the one that its run recorded, or else a new one."""
    if recipe.seed >= 0:
        return recipe
    if saved:
        recorded = str(saved.manifest.recipe["seed"])
    else:
        recorded = str(read_file(run.recipe_file).values.get("seed")) if run.recipe_file.is_file() else ""
    return recipe.model_copy(update={"seed": int(recorded) if recorded.isdecimal() else draw_seed()})
