"""`train`, `serve_rendezvous` and `build_vocab`."""

import logging
import time
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from trainkit.api.recipes import RecipeSource, as_recipe
from trainkit.config.distributed import RENDEZVOUS_PORT
from trainkit.config.launcher import rank_env
from trainkit.errors import UserError
from trainkit.runs.logs import quiet
from trainkit.storage import check_not_existing

if TYPE_CHECKING:
    from trainkit.training.rank import TrainResult

logger = logging.getLogger(__name__)


def train(recipe: RecipeSource, overrides: Sequence[str] = ()) -> "TrainResult":
    """Trains a recipe to its end, going on from the newest checkpoint in its `model_path` if there is one.

    With a `world_size` or `elastic` it starts this node's ranks. Under torchrun, srun or mpirun it is the
    rank that it is given. On SIGTERM or Ctrl-C it saves, and raises `trainkit.Interrupted`. A run that
    diverges raises `trainkit.RunError`.
    """
    place = rank_env()
    with quiet() if place and place.rank else nullcontext():
        recipe = as_recipe(recipe, overrides)
        from trainkit.launch.starting import start

        return start(recipe)


def serve_rendezvous(port: int = RENDEZVOUS_PORT, *, host: str = "127.0.0.1") -> None:
    """Serves the meeting point of one elastic job, until a signal stops it. Port 0 finds a free one.

    It listens on `host` alone, and lets in only nodes that have its secret.
    """
    if not 0 <= port < 2**16:
        raise UserError(f"{port} is not a port; choose one from 1 to 65535")
    from trainkit.launch.starting import silence_torch_logs

    silence_torch_logs()
    from trainkit.launch.gate import job_secret
    from trainkit.launch.rendezvous import serve_gated

    _, port = serve_gated((host, port), job_secret())
    named = f"[{host}]" if ":" in host else host
    logger.info("Serving. Give the nodes training.elastic.endpoint=%s:%d", named, port)
    while True:
        time.sleep(3600)


def build_vocab(recipe: RecipeSource, overrides: Sequence[str] = (), *, force: bool = False) -> list[Path]:
    """Trains each missing SentencePiece model, and counts the corpora into the vocabulary files.

    It reads all lines unless the recipe sets `n_sample`. Returns the files that it wrote.
    """
    recipe = as_recipe(recipe, overrides)
    from trainkit.data import tokenizer_building as building
    from trainkit.data.corpus import Corpora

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
