"""Settles what a run is, and where it starts, before any tensor exists."""

from dataclasses import dataclass, replace
from datetime import date

from trainkit.config.document import read_file
from trainkit.config.recipe import Recipe
from trainkit.data.codec import TextCodec
from trainkit.data.corpus import Corpora
from trainkit.data.tokenizer_building import build_subword_models, build_vocabularies, discard_outdated
from trainkit.formats.description import ModelDescription
from trainkit.peers import DataRank, DistContext
from trainkit.runs.folder import RunFolder, SavedStep
from trainkit.runs.manifest import DEFAULTS, Manifest
from trainkit.seeds import derive_seed, draw_seed
from trainkit.training.agreement import check_ranks_agree
from trainkit.training.parentage import InitFrom
from trainkit.training.precision import with_compute_dtype
from trainkit.training.prior_loading import with_pinned_teacher
from trainkit.training.resuming import check_same_data, check_same_model, check_same_tokenizer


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
