"""`train` and `build_vocab`."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from trainkit.api.recipes import RecipeSource, as_recipe
from trainkit.errors import UserError
from trainkit.storage import refuse_to_overwrite

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainResult:
    """Where a run stands. `best_step` is None without a validation set."""

    model_path: Path
    step: int
    best_step: int | None


def train(recipe: RecipeSource, overrides: Sequence[str] = ()) -> TrainResult:
    """Trains a recipe to its end, going on from the newest checkpoint in its `model_path` if there is one.

    On SIGTERM or Ctrl-C it saves, and raises `trainkit.errors.Interrupted`.
    """
    recipe = as_recipe(recipe, overrides)
    from trainkit.data.corpus import Corpora
    from trainkit.data.sample_files import write_samples
    from trainkit.data.stream import DataStream
    from trainkit.runs.folder import RunFolder
    from trainkit.training.preparation import prepare

    run = RunFolder(Path(recipe.training.model_path))
    run.refuse_if_foreign()
    if recipe.training.gpu_ranks or recipe.training.device != "auto":
        from trainkit.training.assembly import training_device

        training_device(recipe.training)  # A missing device should not wait for a tokenizer's training.
    with _logging_to(recipe.log_file):
        corpora = Corpora.open(recipe)
        with run.locked():
            setup = prepare(recipe, run, corpora)
            with DataStream(setup.recipe, corpora.training, setup.codec) as stream:
                stream.check_corpora()
                if not run.recipe_file.exists() or recipe.overwrite:
                    write_samples(recipe, corpora.training, setup.codec)
                from trainkit.training.assembly import run_training

                progress = run_training(setup, stream)
    return TrainResult(run.path, progress.step, progress.ranking.best_step)


def build_vocab(recipe: RecipeSource, overrides: Sequence[str] = (), *, force: bool = False) -> list[Path]:
    """Trains each missing SentencePiece model, and counts the corpora into the vocabulary files.

    It reads all lines unless the recipe sets `n_sample`. Returns the files that it wrote.
    """
    recipe = as_recipe(recipe, overrides)
    from trainkit.data import tokenizer_building as building
    from trainkit.data.corpus import Corpora

    corpora = Corpora.open(recipe).training
    building.refuse_to_recount(recipe)
    building.discard_outdated(recipe, corpora)
    if not (force or recipe.overwrite):
        for path in building.vocabulary_files(recipe):
            refuse_to_overwrite(path, "pass --force, or set overwrite: true, to replace it")
    written = building.build_subword_models(recipe, corpora, recipe.n_sample or None)
    written += building.build_vocabularies(recipe, corpora, recipe.n_sample or -1, replace=True)
    if not written:
        logger.info("Nothing to build: the SentencePiece model exists, and its pieces are the vocabulary")
    return written


@contextmanager
def _logging_to(log_file: str | None) -> Iterator[None]:
    if not log_file:
        yield
        return
    try:
        Path(log_file).parent.mkdir(parents=True, exist_ok=True)
        handler = logging.FileHandler(log_file, encoding="utf-8")
    except OSError as error:
        raise UserError(f"log_file: cannot write {log_file}: {error.strerror}") from error
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    package = logging.getLogger("trainkit")
    level = package.level
    package.setLevel(min(package.getEffectiveLevel(), logging.INFO))
    package.addHandler(handler)
    try:
        yield
    finally:
        package.removeHandler(handler)
        package.setLevel(level)
        handler.close()
