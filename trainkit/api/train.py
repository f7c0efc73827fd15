"""`train`, `build_vocab`, `serve_rendezvous` and `load_recipe`."""

import logging
import time
from collections.abc import Mapping
from contextlib import nullcontext
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from trainkit.config.launcher import rank_env
from trainkit.config.loading.compose import Overrides, drop_displaced_keys
from trainkit.config.loading.document import Document, Origin
from trainkit.config.loading.loader import TRAIN_FROM, check_recipe, read_recipe, typed_recipe
from trainkit.config.recipe import Recipe
from trainkit.config.sections.distributed import RENDEZVOUS_PORT
from trainkit.config.sections.training import TrainingConfig
from trainkit.config.sections.transform_options import FIRST_CLEAN_DEFAULTS
from trainkit.console import quiet
from trainkit.data.corpus.sources import with_hub_files
from trainkit.errors import UserError
from trainkit.runs.folder import RunFolder
from trainkit.storage import check_not_existing

if TYPE_CHECKING:
    from trainkit.training.rank import TrainResult

logger = logging.getLogger(__name__)

RecipeSource: TypeAlias = Recipe | str | PathLike[str] | Mapping[str, Any]


def load_recipe(path: str | PathLike[str] | Mapping[str, Any], overrides: Overrides = ()) -> Recipe:
    """Reads a recipe, from a file or a dict, with what it extends and with its overrides.

    Overrides are a dict with nested or dotted keys, or a list such as `["training.train_steps=50"]`.

    What it leaves unset comes from its `train_from` model, if it has one. Raises a `UserError` that lists
    every problem. Keys that have no effect are logged as warnings.
    """
    if not isinstance(path, str | PathLike | Mapping):
        raise UserError(f"a recipe is read from a file's path or a dict, not {type(path).__name__}")
    document = read_recipe(path, overrides)
    _inherit(document)
    return typed_recipe(document)


def train(recipe: RecipeSource, overrides: Overrides = ()) -> "TrainResult":
    """Trains a recipe to its end, resuming from the newest checkpoint in its `model_path` if there is one.

    With a `world_size` or `elastic` it starts this node's ranks. Under torchrun, srun or mpirun it is the
    rank that it is given. On SIGTERM or Ctrl-C it saves, and raises `trainkit.Interrupted`. A run that
    diverges raises `trainkit.RunError`.
    """
    env = rank_env()
    with quiet() if env and env.rank else nullcontext():
        recipe = as_recipe(recipe, overrides)
        from trainkit.launch.start import start

        return start(recipe)


def serve_rendezvous(port: int = RENDEZVOUS_PORT, *, host: str = "127.0.0.1") -> None:
    """Serves the rendezvous of one elastic job, until a signal stops it. Port 0 finds a free one.

    It listens on `host` alone, and admits only nodes that have its secret.
    """
    if not 0 <= port < 2**16:
        raise UserError(f"{port} is not a port; choose one from 1 to 65535")
    from trainkit.launch.start import silence_torch_logs

    silence_torch_logs()
    from trainkit.launch.gate import job_secret
    from trainkit.launch.rendezvous import serve_gated

    _, port = serve_gated((host, port), job_secret())
    named = f"[{host}]" if ":" in host else host
    logger.info("Serving. Give the nodes training.elastic.endpoint=%s:%d", named, port)
    while True:
        time.sleep(3600)


def build_vocab(recipe: RecipeSource, overrides: Overrides = (), *, force: bool = False) -> list[Path]:
    """Trains each missing SentencePiece model, and counts the corpora into the vocabulary files.

    It reads all lines unless the recipe sets `n_sample`. Returns the files that it wrote.
    """
    recipe = as_recipe(recipe, overrides)
    from trainkit.data.codec import building
    from trainkit.data.corpus.corpora import Corpora

    corpora = Corpora.open(recipe).training
    building.check_vocabulary_is_unused(recipe)
    building.discard_outdated(recipe, corpora)
    if not (force or recipe.overwrite):
        for path in building.vocabulary_files(recipe):
            check_not_existing(path, "pass --force, or set overwrite: true, to replace it")
    written = building.build_subword_models(recipe, corpora, recipe.n_sample or None)
    written += building.build_vocabularies(recipe, corpora, recipe.n_sample or -1, replace=True)
    if not recipe.builds_tokenizer:
        logger.info("Nothing to build: the tokenizer and its vocabulary come with the model")
    elif not written:
        logger.info("Nothing to build: the SentencePiece model exists, and its pieces are the vocabulary")
    return written


def as_recipe(source: RecipeSource, overrides: Overrides) -> Recipe:
    """The recipe that a public function was given, checked, and with its `hf://` corpora downloaded."""
    return with_hub_files(_checked(source, overrides))


def _checked(source: RecipeSource, overrides: Overrides) -> Recipe:
    if not isinstance(source, Recipe):
        return load_recipe(source, overrides)
    if overrides:
        raise UserError(
            "overrides apply to a file or a dict; give them to load_recipe, which makes the Recipe"
        )
    document = Document(Origin(), source.model_dump(exclude_unset=True, exclude_none=True))
    if _inherit(document):
        return typed_recipe(document)
    check_recipe(source)
    return source


def _inherit(document: Document) -> bool:
    """Applies the run's edition of the defaults, and `train_from`'s settings. True if it has those."""
    path: Any = document.get(("training", "model_path")) or TrainingConfig.model_fields["model_path"].default
    saved = RunFolder(Path(path)).newest_manifest() if isinstance(path, str) else None
    if not (saved and saved.manifest.defaults == 1):
        drop_displaced_keys(document)
    else:
        sections = [saved.manifest.recipe, *saved.manifest.recipe["data"].values()]
        if any("clean" in each.get("transforms", ()) for each in sections):
            document.underlay({"transforms_configs": {"clean": FIRST_CLEAN_DEFAULTS}})
    if not (document.get(TRAIN_FROM) or (saved and saved.manifest.inherited)):
        return False
    from trainkit.training.run.inheritance import inherit

    inherit(document, saved)
    return True
