"""Settles what a run is, and where it starts, before any tensor exists."""

from dataclasses import dataclass

from trainkit.config.document import read_file
from trainkit.config.recipe import Recipe
from trainkit.data.codec import TextCodec
from trainkit.data.codec_loading import load_codec
from trainkit.data.corpus import Corpora
from trainkit.data.tokenizer_building import build_subword_models, build_vocabularies, discard_outdated
from trainkit.runs.folder import RunFolder, SavedStep
from trainkit.seeds import draw_seed
from trainkit.training.resuming import refuse_other_data, refuse_other_model, refuse_other_tokens


@dataclass(frozen=True)
class Setup:
    """`recipe` has a seed. `saved` is the checkpoint to resume from."""

    recipe: Recipe
    run: RunFolder
    corpora: Corpora
    codec: TextCodec
    saved: SavedStep | None


def prepare(recipe: Recipe, run: RunFolder, corpora: Corpora) -> Setup:
    """Builds what the tokenizer lacks, and refuses a recipe that does not fit the run's checkpoint."""
    saved = run.newest_sound_step()
    recipe = with_seed(recipe, run, saved)
    if saved:
        refuse_other_model(recipe, saved)
        refuse_other_data(recipe, corpora, saved)
    discard_outdated(recipe, corpora.training)
    build_subword_models(recipe, corpora.training)
    build_vocabularies(recipe, corpora.training)
    codec = load_codec(recipe)
    if saved:
        refuse_other_tokens(recipe, codec, saved)
    return Setup(recipe, run, corpora, codec, saved)


def with_seed(recipe: Recipe, run: RunFolder, saved: SavedStep | None = None) -> Recipe:
    """A recipe without a seed takes the one that its run recorded, or else a new one."""
    if recipe.seed >= 0:
        return recipe
    if saved:
        recorded = str(saved.manifest.recipe["seed"])
    else:
        recorded = str(read_file(run.recipe_file).values.get("seed")) if run.recipe_file.is_file() else ""
    return recipe.model_copy(update={"seed": int(recorded) if recorded.isdecimal() else draw_seed()})
