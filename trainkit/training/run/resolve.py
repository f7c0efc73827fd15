"""`resolve_run`: the one set-up behind `train`, `check` and `preview`, so that they cannot disagree."""

import json
import logging
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any, Literal

from trainkit.comm import DataRank, DistContext, name_ranks
from trainkit.config.loading.document import read_file
from trainkit.config.loading.resolved import differences
from trainkit.config.recipe import Recipe
from trainkit.config.sections.objective import DEFAULT_OBJECTIVE, objective_class
from trainkit.data.batching import BatchRule
from trainkit.data.codec.base import TextCodec
from trainkit.data.codec.building import (
    build_subword_models,
    build_vocabularies,
    discard_outdated,
    needs_building,
)
from trainkit.data.corpus.corpora import Corpora, Prompting
from trainkit.data.eval_set import EvalSet
from trainkit.data.stream import DataStream
from trainkit.errors import UserError
from trainkit.formats.description import ModelDescription
from trainkit.formats.opening import StoredModel
from trainkit.optim.schedules import LossScale
from trainkit.runs.folder import MODEL_FOLDER, RunFolder, SavedStep
from trainkit.runs.manifest import DEFAULTS, Manifest
from trainkit.scorers.texts import try_scorers
from trainkit.seeds import derive_seed, draw_seed
from trainkit.specs.backend import TransformersSpec
from trainkit.training.metrics.trackers.client import check_trackers
from trainkit.training.metrics.writer import check_tensorboard
from trainkit.training.progress import Progress, reason_to_end
from trainkit.training.run.fingerprints import fingerprints
from trainkit.training.run.inheritance import KEEPS_STEP
from trainkit.training.run.init_from import InitFrom, check_fits_backend
from trainkit.training.run.metric_prompts import add_prompts
from trainkit.training.run.resume import (
    check_same_data,
    check_same_model,
    check_same_objective,
    check_same_tokenizer,
    outdated_parts,
    resumed_progress,
)
from trainkit.training.run.teacher import (
    check_teacher_fits,
    model_fingerprints,
    with_reward_models,
    with_teacher,
)

logger = logging.getLogger(__name__)

Command = Literal["train", "check", "preview"]


@dataclass(frozen=True)
class ResolvedRun:
    """What a run is and where it starts, before any tensor exists.

    recipe: with its seed, its step size and (except in a preview) its `compute_dtype` settled.
    teacher: the model to distil, or the `lm_prior_model`, whose weights are not read yet.
    saved: the checkpoint to resume from.
    eval_sets: the validation sets. The first picks the best step.
    fingerprints: what each new manifest stores under that key.
    """

    recipe: Recipe
    run: RunFolder
    corpora: Corpora
    description: ModelDescription
    init_from: InitFrom
    teacher: StoredModel | None
    saved: SavedStep | None
    world: DistContext
    stream: DataStream
    eval_sets: list[EvalSet]
    fingerprints: dict[str, Any]
    progress: Progress

    @property
    def codec(self) -> TextCodec:
        return self.description.codec

    @property
    def notices(self) -> list[str]:
        """Where training differs from what the published model or the recipe would lead one to expect."""
        architecture, lineage = self.description.architecture, self.description.lineage
        notices = list(lineage.notices) if lineage else []
        if isinstance(architecture, TransformersSpec) and (adapter := self.description.adapter):
            trained = [f"{re.sub(r'[.][0-9]+', '', each)}." for each in adapter.adaptation.trained]
            fixed = [each for each in architecture.unadaptable if not _is_among(each, trained)]
            fate = "these weights stay frozen, and are not quantized"
            notices += [f"No adapter reaches {', '.join(fixed)}: {fate}"] * bool(fixed)
        return notices

    @property
    def defaults(self) -> int:
        """The edition of the defaults with which the run began."""
        return int(self.fingerprints["defaults"])

    @property
    def data_rank(self) -> DataRank:
        """This rank's place on the data-parallel axis."""
        dims = self.recipe.training.parallel_dims(self.world.size)
        return DataRank(dims.places()[self.world.rank]["data"], dims.data)


def _is_among(matrix: str, modules: list[str]) -> bool:
    """`matrix` is the last two parts of a path: a module's, or else that of one of its parameters."""
    return any(each.endswith((f".{matrix}.", f".{matrix.partition('.')[0]}.")) for each in modules)


@contextmanager
def resolve_run(
    recipe: Recipe, corpora: Corpora, world: DistContext, command: Command
) -> Iterator[ResolvedRun]:
    """Resolves a recipe against its run folder, `train_from` and data. The stream is open within the block.

    All ranks call it. For `train`, the leader holds the run's lock and builds a missing tokenizer in place.
    The other commands write nothing. `preview` also skips what only matters once a run starts, since it is
    how one looks into dropped examples.

    torch is loaded only to choose an `auto` dtype, and to read eole's optimizer, a teacher or chat markers.
    """
    run, written = RunFolder(Path(recipe.training.model_path)), recipe.training
    recipe, saved = _find_checkpoint(recipe, run, corpora, world, command)
    # Neither an elastic job's updates nor a plan may depend on how many ranks are there just now.
    ranks = world.size if command == "train" and not written.elastic else written.world_size
    recipe = _with_step_size(recipe, saved, ranks)
    recipe, teacher = with_teacher(recipe)
    recipe, reward_models = with_reward_models(recipe)
    init_from = InitFrom.of(recipe, saved)
    if command != "preview":
        init_from = init_from.probed(recipe, world)
    recipe, codec = _resolve_codec(recipe, corpora, init_from, saved, world, command)
    init_from.adapt_corpora(recipe, corpora, codec, saved)
    # `check` downloads no weights.
    if command == "train" or (command == "check" and init_from.is_local):
        markers = world.is_leader and init_from.untrained_markers(recipe, codec, corpora)
        init_from = replace(init_from, markers=tuple(world.control.from_leader(markers)))
    description = init_from.describe(recipe, codec, corpora)
    if teacher:
        check_teacher_fits(teacher, recipe, description)
    recipe = _for_objective(recipe)
    for corpus in (*corpora.training, *corpora.validation):
        corpus.prompting = Prompting(description.inference.system_prompt, recipe.objective.needs.answer)
    now = fingerprints(recipe, corpora, description.codec, saved.manifest.defaults if saved else DEFAULTS)
    now["accum_count"] = None if written.micro_batches_per_step else written.accum_count
    now |= {"legacy": init_from.inherited} if init_from.inherited else {}
    if (models := [*filter(None, [teacher]), *reward_models]) and command != "preview":
        now["models"] = world.control.from_leader(world.is_leader and model_fingerprints(models, saved))
    with DataStream(recipe, corpora.training, description.codec, world.data) as stream:
        if world.is_leader:
            stream.check_corpora()
        eval_sets = _eval_sets(recipe, corpora, description.codec)
        for eval_set in world.control.share(eval_sets):
            eval_set.check_not_empty()
        progress = Progress()
        if start := saved or (init_from.state if written.reset_optim in KEEPS_STEP else None):
            outdated = outdated_parts(start, now, recipe, corpora, description.codec)
            progress = resumed_progress(recipe, start, now, outdated, is_new_run=not saved)
        if stream.has_ended(progress.cursor):
            progress = replace(progress, data_ends_at=progress.step)
        if start and not saved:
            _check_not_finished(recipe, progress)
        if command != "preview":
            if world.is_leader:
                check_tensorboard(recipe)
                check_trackers(recipe)
                init_from.check_state_integrity(recipe)
            add_prompts(recipe, description, eval_sets)
            if command == "train" and world.is_leader and eval_sets:
                try_scorers(recipe.metrics.values())
            if not saved:
                stream.account_for_drops(progress.cursor)
            if (objective := recipe.objective).type != DEFAULT_OBJECTIVE:
                first = stream.largest_batches(progress.cursor, progress.step)[0]
                objective_class(objective.type).check(objective.options, first)
            recipe = _with_compute_dtype(recipe, saved, world)
            check_fits_backend(recipe, description)  # Again, now that the dtype is known.
        scale = (progress.loss_scale or LossScale()) if recipe.training.compute_dtype == "fp16" else None
        progress = replace(progress, loss_scale=scale)
        yield ResolvedRun(
            recipe,
            run,
            corpora,
            description,
            init_from,
            teacher,
            saved,
            world,
            stream,
            eval_sets,
            now,
            progress,
        )


def check_ranks_agree(world: DistContext, facts: dict[str, Any], hint: str) -> None:
    """Names the ranks whose `facts` differ from the majority's, or in a tie from rank 0's."""
    seen = [json.dumps(each) for each in world.control.gather(facts)]
    usual = Counter(seen).most_common(1)[0][0]
    if odd := [rank for rank, each in enumerate(seen) if each != usual]:
        key, right, wrong = next(
            differences(json.loads(usual), json.loads(seen[odd[0]])),
            ("the order of corpora", "another", "one"),
        )
        other = name_ranks([seen.index(usual)], world.hosts)
        raise_on_leader(
            world, f"{name_ranks(odd, world.hosts)}: {key} is {wrong}, but on {other} it is {right}; {hint}"
        )


def raise_on_leader(world: DistContext, message: str) -> None:
    """Reports an error once. The leader's exit ends the other ranks, which wait here."""
    if world.is_leader:
        raise UserError(message)
    world.control.barrier()


def _find_checkpoint(
    recipe: Recipe, run: RunFolder, corpora: Corpora, world: DistContext, command: Command
) -> tuple[Recipe, SavedStep | None]:
    """The recipe with its seed, and the checkpoint to resume from. The leader chooses both."""
    saved = None
    if world.is_leader:
        saved = run.newest_sound_step(MODEL_FOLDER if command == "preview" else "")
        recipe = _with_seed(recipe, run, saved)
        if saved:
            check_same_objective(recipe, saved)
            check_same_model(recipe, saved)
            check_same_data(recipe, corpora, saved)
        if command == "train":
            discard_outdated(recipe, corpora.training)
            build_subword_models(recipe, corpora.training)
            build_vocabularies(recipe, corpora.training)
    seed, step = world.control.from_leader([recipe.seed, saved and saved.manifest.step])
    saved = SavedStep(run.step_folder(step), Manifest.read(run.step_folder(step))) if step else None
    return recipe.model_copy(update={"seed": seed}), saved


def _with_seed(recipe: Recipe, run: RunFolder, saved: SavedStep | None) -> Recipe:
    """A recipe without a seed takes the one that its run recorded, or else a new one."""
    if recipe.seed >= 0:
        return recipe
    if saved:
        recorded = str(saved.manifest.recipe["seed"])
    else:
        recorded = str(read_file(run.recipe_file).values.get("seed")) if run.recipe_file.is_file() else ""
    return recipe.model_copy(update={"seed": int(recorded) if recorded.isdecimal() else draw_seed()})


def _with_step_size(recipe: Recipe, saved: SavedStep | None, ranks: int) -> Recipe:
    """`accum_count` is for each data-parallel rank. The size that it first gave holds until it is edited."""
    training = recipe.training
    if training.micro_batches_per_step:
        return recipe
    sizes = [count * training.parallel_dims(ranks).data for count in training.accum_count]
    if saved and saved.manifest.fingerprints["accum_count"] == training.accum_count:
        sizes = saved.manifest.recipe["training"]["micro_batches_per_step"]
    return with_training(recipe, micro_batches_per_step=sizes)


def _with_compute_dtype(recipe: Recipe, saved: SavedStep | None, world: DistContext) -> Recipe:
    """Settles `auto`. A run keeps the dtype that it began in, on any device."""
    training, has_bf16 = recipe.training, False
    if training.compute_dtype != "auto":
        return recipe
    if saved:
        return with_training(recipe, compute_dtype=saved.manifest.recipe["training"]["compute_dtype"])
    if training.device != "cpu":
        from trainkit.kernels.device import has_bf16_units, training_device

        device = training_device(training, world.local_rank)
        has_bf16 = device.type != "cpu" and has_bf16_units(device)
    return with_training(recipe, compute_dtype="bf16" if all(world.control.gather(has_bf16)) else "fp32")


def with_training(recipe: Recipe, **keys: Any) -> Recipe:
    """A copy with those `training` keys changed. It is not validated again."""
    return recipe.model_copy(update={"training": recipe.training.model_copy(update=keys)})


def _for_objective(recipe: Recipe) -> Recipe:
    """Records the objective's criterion, and turns dropout off for one that compares probabilities."""
    needs, training, keys = recipe.objective.needs, recipe.training, dict[str, Any]()
    if needs.criterion != "ppl" and recipe.validates:
        keys["early_stopping_criteria"] = training.early_stopping_criteria or needs.criterion
    rates = (
        *training.dropout,
        *training.attention_dropout,
        training.activation_dropout,
        training.embedding_dropout,
    )
    if needs.has_twins and not any((*rates, training.lora_layers and training.lora_dropout)):
        name = recipe.objective.type
        raise UserError(f"the objective {name} compares two dropout masks; set training.dropout above 0")
    if not needs.has_dropout:
        if any(rates):
            logger.info(
                "Dropout is off, as the objective %s needs exact probabilities", recipe.objective.type
            )
        zeros = [0.0] * len(training.dropout_steps)
        keys |= {
            "dropout": zeros,
            "attention_dropout": zeros,
            "activation_dropout": 0.0,
            "embedding_dropout": 0.0,
        }
    return with_training(recipe, **keys) if keys else recipe


def _resolve_codec(
    recipe: Recipe,
    corpora: Corpora,
    init_from: InitFrom,
    saved: SavedStep | None,
    world: DistContext,
    command: Command,
) -> tuple[Recipe, TextCodec]:
    """The codec, and the recipe with the `chat_date` that its template needs."""
    missing = needs_building(recipe, corpora.training) if command != "train" else []
    codec = _temporary_codec(recipe, corpora, init_from, missing) if missing else init_from.codec(recipe)
    today = world.control.from_leader(date.today().isoformat())
    if codec.chat and codec.chat.uses_date and not recipe.chat_date:
        recorded = saved and saved.manifest.recipe.get("chat_date")
        recipe = recipe.model_copy(update={"chat_date": recorded or today})
        codec = init_from.codec(recipe)
    if saved and world.is_leader:
        check_same_tokenizer(recipe, codec, saved)
    facts = {
        "the tokenizer's fingerprint": codec.fingerprint,
        "the chat template's": codec.chat and derive_seed(str(codec.chat.tokenizer.chat_template)),
        **{f"the fingerprint of {name}'s file": each.fingerprint for name, each in codec.pair_lists.items()},
    }
    check_ranks_agree(world, facts, "give every node the same files")
    return recipe, codec


def _temporary_codec(recipe: Recipe, corpora: Corpora, init_from: InitFrom, missing: list[Path]) -> TextCodec:
    """Builds the `missing` files as `train` would, but under a temporary root."""
    logger.info("The tokenizer is not built yet, so a temporary one is built, just as `train` would build it")
    with tempfile.TemporaryDirectory() as root:

        def moved(path: str | Path) -> Path:
            return Path(root, *Path(path).resolve().parts[1:])

        def moved_keys(section: Any, *keys: str) -> dict[str, Any]:
            named = {key: getattr(section, key) for key in keys}
            return {key: str(moved(name)) for key, name in named.items() if name and Path(name) in missing}

        options = recipe.transforms_configs.sentencepiece
        options = options.model_copy(update=moved_keys(options, "src_subword_model", "tgt_subword_model"))
        keys = moved_keys(recipe, "src_vocab", "tgt_vocab")
        keys["transforms_configs"] = recipe.transforms_configs.model_copy(update={"sentencepiece": options})
        trial = with_training(
            recipe.model_copy(update=keys), model_path=str(moved(recipe.training.model_path))
        )
        trial.tokenizer_folder.mkdir(parents=True)
        for path in recipe.tokenizer_folder.glob("*"):
            if path.is_file() and path not in missing:
                shutil.copyfile(path, trial.tokenizer_folder / path.name)
        try:
            build_subword_models(trial, corpora.training)
            build_vocabularies(trial, corpora.training)
            return init_from.codec(trial)
        except UserError as error:
            raise UserError(str(error).replace(root, "")) from error


def _eval_sets(recipe: Recipe, corpora: Corpora, codec: TextCodec) -> list[EvalSet]:
    training = recipe.training
    rule = BatchRule(training.valid_batch_size, training.batch_type)
    return [
        EvalSet(corpus, codec, recipe.context_length, rule, training.masks_prompts)
        for corpus in sorted(corpora.validation, key=lambda corpus: corpus is not corpora.primary_valid)
    ]


def _check_not_finished(recipe: Recipe, progress: Progress) -> None:
    """For a new run that takes its step from `train_from`."""
    if reason := reason_to_end(recipe, progress):
        hint = "lengthen the run, or set training.reset_optim: all to count from step 1"
        raise UserError(
            f"there is nothing to do: train_from is at step {progress.step}, and {reason}; {hint}"
        )
    logger.info(
        "Continuing from step %d of train_from, as reset_optim is %s",
        progress.step,
        recipe.training.reset_optim,
    )
