"""All that one rank does in a run. Without a job of several, that is the whole run."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from trainkit.comm import DistContext
from trainkit.config.recipe import Recipe
from trainkit.console import logging_to
from trainkit.data.codec.building import write_samples
from trainkit.data.corpus.corpora import Corpora, index_part
from trainkit.data.stream import DataStream
from trainkit.runs.folder import RunFolder
from trainkit.training.run.resolve import (
    ResolvedRun,
    check_ranks_agree,
    check_ranks_share_folder,
    check_ranks_share_recipe,
    prepare,
)


@dataclass(frozen=True)
class TrainResult:
    """Where a run stands. `best_step` is None without a validation set."""

    model_path: Path
    step: int
    best_step: int | None


def train_rank(recipe: Recipe, world: DistContext) -> TrainResult:
    with prepared(recipe, world) as (resolved, stream):
        # For one process, torch loads only now, so that every error before is quick.
        from trainkit.training.build import run_training

        progress = run_training(resolved, stream)
    return TrainResult(resolved.run.path, progress.step, progress.ranking.best_step)


@contextmanager
def prepared(recipe: Recipe, world: DistContext) -> Iterator[tuple[ResolvedRun, DataStream]]:
    """Within the block, the run folder is locked and the data is open."""
    run = RunFolder(Path(recipe.training.model_path))
    check_ranks_share_recipe(world, recipe)
    with ExitStack() as stack:
        if world.is_leader:
            run.check_is_ours()
        if world.is_leader and recipe.log_file:
            stack.enter_context(logging_to(Path(recipe.log_file)))
        corpora = _open_corpora(recipe, world)
        if world.is_leader:
            stack.enter_context(run.locked(world.job))
        if world.size == 1 and not world.job:
            stack.enter_context(run.noting_a_kill())
        check_ranks_share_folder(world, run)
        if world.size > 1 or world.job:
            stack.enter_context(logging_to(run.log_of(world.rank), awaits_verdict=True))
        resolved = prepare(recipe, run, corpora, world)
        stream = stack.enter_context(
            DataStream(resolved.recipe, corpora.training, resolved.codec, world.data)
        )
        if world.is_leader:
            stream.check_corpora()
            if not run.recipe_file.exists() or recipe.overwrite:
                write_samples(recipe, corpora.training, resolved.codec)
        yield resolved, stream


def _open_corpora(recipe: Recipe, world: DistContext) -> Corpora:
    if world.size > 1:
        # All ranks divide the files. Where nodes do not share a cache, each then makes up the rest.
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
