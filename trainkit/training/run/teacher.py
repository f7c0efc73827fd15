"""Opens and checks the models that a run learns from: a teacher or `lm_prior_model`, and reward models."""

from collections.abc import Iterable
from pathlib import Path

from trainkit.config.recipe import Recipe
from trainkit.errors import UserError
from trainkit.formats.description import ModelDescription
from trainkit.formats.opening import StoredModel, open_model
from trainkit.runs.folder import SavedStep
from trainkit.specs.backend import TransformersSpec
from trainkit.tokenization.vocabulary import Vocabulary

_TEACHER, _PRIOR = ("objective", "teacher_model_name_or_path"), ("training", "lm_prior_model")


def _key(recipe: Recipe) -> tuple[str, str]:
    return _TEACHER if recipe.objective.needs.teacher else _PRIOR


def with_teacher(recipe: Recipe) -> tuple[Recipe, StoredModel | None]:
    """The recipe has it pinned to a step or commit, so that a resume can report that it has changed."""
    training, (section, key) = recipe.training, _key(recipe)
    if not (name := recipe.objective.needs.teacher or (training.lm_prior_lambda and training.lm_prior_model)):
        return recipe, None
    try:
        teacher = open_model(name).generative("teach")
    except UserError as error:
        raise UserError(f"{section}.{key}: {error}") from error
    if teacher.description.architecture.encoder and section == "training":
        raise UserError(f"{section}.{key}: {teacher.name} is a translation model; name a language model")
    pinned = getattr(recipe, section).model_copy(update={key: teacher.name})
    return recipe.model_copy(update={section: pinned}), teacher


def with_reward_models(recipe: Recipe) -> tuple[Recipe, list[StoredModel]]:
    """The recipe has them pinned, as a teacher is."""
    if not (names := recipe.objective.needs.reward_models):
        return recipe, []
    from trainkit.rewards import open_reward_model

    models = {name: open_reward_model(name) for name in names}
    rewards = [
        {"model": models[each["model"]].name} if isinstance(each, dict) and "model" in each else each
        for each in recipe.objective.options.rewards
    ]
    pinned = recipe.objective.model_copy(update={"rewards": rewards})
    return recipe.model_copy(update={"objective": pinned}), list(models.values())


def model_fingerprints(models: Iterable[StoredModel], saved: SavedStep | None) -> dict[str, str]:
    """Of the local ones, by name. It refuses other weights under a name that `saved` knows."""
    from trainkit.formats.weights import fingerprint

    found = {each.name: fingerprint(each.native_weights()) for each in models if Path(each.name).is_dir()}
    before = saved.manifest.fingerprints.get("models", {}) if saved else {}
    if saved and (
        name := next((name for name in found if before.get(name, found[name]) != found[name]), None)
    ):
        hint = "put them back, or move the model and name its new place to go on with these"
        raise UserError(f"the run learns from {name}, whose weights changed since {saved.path}; {hint}")
    return found


def check_teacher_fits(teacher: StoredModel, recipe: Recipe, description: ModelDescription) -> None:
    subject, is_prior = f"{'.'.join(_key(recipe))}: {teacher.name}", _key(recipe) == _PRIOR
    theirs, ours, architecture = teacher.description.codec, description.codec, description.architecture
    if not is_prior and theirs.translates != ours.translates:
        kinds = "a language model", "an encoder-decoder"
        raise UserError(
            f"{subject} is {kinds[theirs.translates]}, and the student is {kinds[ours.translates]}"
        )
    sides = {"output": (theirs.output_vocabulary, ours.output_vocabulary)}
    sides |= {"source": (theirs.vocabularies["src"], ours.vocabularies["src"])} if theirs.translates else {}
    for side, vocabularies in sides.items():
        # Under tensor parallelism, which the prior allows, the sizes must agree too.
        one, other = (list(each.tokens) if is_prior else _without_padding(each) for each in vocabularies)
        if one != other:
            pairs = enumerate(zip(one, other, strict=False))
            difference = next(
                (
                    f"its token {index} is {first!r}, not {second!r}"
                    for index, (first, second) in pairs
                    if first != second
                ),
                f"it has {len(one)} tokens, not {len(other)}",
            )
            hint = "train both with the same vocabulary file and tokenizer"
            raise UserError(
                f"{subject} has a different vocabulary from this model's {side}: {difference}; {hint}"
            )
    if (limit := teacher.description.architecture.n_positions) and limit < description.context_length:
        raise UserError(f"{subject} reads {limit} tokens at most; lower training.context_length to that")
    if (
        isinstance(architecture, TransformersSpec)
        and architecture.probed
        and architecture.probed.has_own_head
    ):
        raise UserError(
            f"{subject}: {architecture.lacks('learning from a teacher with a head like this one')}"
        )


def _without_padding(vocabulary: Vocabulary) -> list[str]:
    tokens, fillers = list(vocabulary.tokens), set(vocabulary.filler_ids())
    while len(tokens) - 1 in fillers:
        tokens.pop()
    return tokens
