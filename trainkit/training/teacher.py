"""Opens a recipe's `lm_prior_model`, and refuses one that does not fit the model in training."""

from typing import TYPE_CHECKING

from trainkit.config.recipe import Recipe
from trainkit.config.sections.training import TrainingConfig
from trainkit.errors import UserError
from trainkit.formats.description import ModelDescription
from trainkit.formats.opening import StoredModel, open_model

if TYPE_CHECKING:
    import torch

    from trainkit.objectives.base import Teacher


def with_pinned_teacher(recipe: Recipe) -> Recipe:
    """Names its very step or commit, so that a resume can report that it has become another."""
    if (stored := open_teacher(recipe.training, None)) is None:
        return recipe
    training = recipe.training.model_copy(update={"lm_prior_model": stored.name})
    return recipe.model_copy(update={"training": training})


def open_teacher(training: TrainingConfig, description: ModelDescription | None) -> StoredModel | None:
    """Reads no weights. Without the `description` of the model in training, less can be checked."""
    if not (training.lm_prior_model and training.lm_prior_lambda):
        return None
    try:
        stored = open_model(training.lm_prior_model)
        _check_fit(stored, description)
    except UserError as error:
        raise UserError(f"training.lm_prior_model: {error}") from error
    return stored


def _check_fit(stored: StoredModel, description: ModelDescription | None) -> None:
    teacher = stored.description
    if teacher.architecture.encoder:
        raise UserError(f"{stored.name} is a translation model; name a language model")
    if description is None:
        return
    theirs, ours = teacher.codec.output_vocabulary.tokens, description.codec.output_vocabulary.tokens
    if theirs != ours:
        pairs = enumerate(zip(theirs, ours, strict=False))
        difference = next(
            (f"its token {index} is {one!r}, not {other!r}" for index, (one, other) in pairs if one != other),
            f"it has {len(theirs)} tokens, not {len(ours)}",
        )
        hint = "train both with the same vocabulary file and tokenizer"
        raise UserError(
            f"{stored.name} has another vocabulary than this model's output: {difference}; {hint}"
        )
    if (reach := teacher.architecture.n_positions) and reach < description.context_length:
        raise UserError(f"{stored.name} reads {reach} tokens at most; lower training.context_length to that")


def load_teacher(
    training: TrainingConfig, description: ModelDescription, device: "torch.device"
) -> "Teacher | None":
    """It computes in bf16 if training does on an accelerator. Otherwise in fp32: it may overflow fp16."""
    import torch

    from trainkit.formats.model_folder import read_model
    from trainkit.objectives.base import Teacher

    if (stored := open_teacher(training, description)) is None:
        return None
    ours, theirs = description.codec.start_id, stored.description.codec.start_id
    start_ids = None if ours is None or theirs is None else (ours, theirs)
    dtype = torch.bfloat16 if training.compute_dtype == "bf16" and device.type != "cpu" else torch.float32
    return Teacher(
        read_model(stored, device, dtype), training.lm_prior_lambda, training.lm_prior_tau, start_ids
    )
