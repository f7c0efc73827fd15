"""All that one rank does in a run. Without a job of several, that is the whole run."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from trainkit.config.recipe import Recipe
from trainkit.data.corpus import Corpora, index_part
from trainkit.data.sample_files import write_samples
from trainkit.data.stream import DataStream
from trainkit.peers import Team
from trainkit.runs.folder import RunFolder
from trainkit.runs.logs import logging_to
from trainkit.training import agreement
from trainkit.training.preparation import Setup, prepare


@dataclass(frozen=True)
class TrainResult:
    """Where a run stands. `best_step` is None without a validation set."""

    model_path: Path
    step: int
    best_step: int | None


def train_rank(recipe: Recipe, team: Team) -> TrainResult:
    with prepared(recipe, team) as (setup, stream):
        # For one process, torch loads only now, so that every error before is quick.
        from trainkit.training.assembly import run_training

        progress = run_training(setup, stream)
    return TrainResult(setup.run.path, progress.step, progress.ranking.best_step)


@contextmanager
def prepared(recipe: Recipe, team: Team) -> Iterator[tuple[Setup, DataStream]]:
    """Within the block, the run folder is locked and the data is open."""
    run = RunFolder(Path(recipe.training.model_path))
    agreement.require_same_recipe(team, recipe)
    with ExitStack() as stack:
        if team.is_leader:
            run.refuse_if_foreign()
        if team.is_leader and recipe.log_file:
            stack.enter_context(logging_to(Path(recipe.log_file)))
        corpora = _open_corpora(recipe, team)
        if team.is_leader:
            stack.enter_context(run.locked(team.job))
        if team.size == 1 and not team.job:
            stack.enter_context(run.noting_a_kill())
        agreement.require_same_folder(team, run)
        if team.size > 1 or team.job:
            stack.enter_context(logging_to(run.log_of(team.rank), awaits_verdict=True))
        setup = prepare(recipe, run, corpora, team)
        stream = stack.enter_context(DataStream(setup.recipe, corpora.training, setup.codec, team.data))
        if team.is_leader:
            stream.check_corpora()
            if not run.recipe_file.exists() or recipe.overwrite:
                write_samples(recipe, corpora.training, setup.codec)
        yield setup, stream


def _open_corpora(recipe: Recipe, team: Team) -> Corpora:
    if team.size > 1:
        # All ranks divide the files. Where nodes do not share a cache, each then makes up the rest.
        for ranks in dict.fromkeys([tuple(range(team.size)), tuple(team.node_ranks)]):
            index_part(recipe, ranks.index(team.rank), len(ranks))
            team.control.barrier()
    corpora = Corpora.open(recipe)
    texts = {
        f"corpus {each.name}": f"{len(each):,} lines with the fingerprint {each.fingerprint[:12]}"
        for each in [*corpora.training, *corpora.validation]
    }
    agreement.require_same(team, texts, "give every node the same files")
    return corpora
