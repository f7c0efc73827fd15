"""What a recipe's objective asks of its other sections."""

from collections.abc import Iterator
from operator import attrgetter

from trainkit.config.sections.metrics import BUILT_IN_METRICS, is_code
from trainkit.config.sections.objective import DEFAULT_OBJECTIVE, LOSS_KEYS, objective_class
from trainkit.config.sections.root import RecipeKeys
from trainkit.options import Diagnostic, did_you_mean, under

_RELATED = ("objective.type",)
_MODEL_PARALLEL_KEYS = tuple(f"{each}_parallel_size" for each in ("tensor", "pipeline", "sequence", "expert"))


def objective_conflicts(recipe: RecipeKeys) -> Iterator[Diagnostic]:
    name, needs, training = recipe.objective.type, recipe.objective.needs, recipe.training
    yield from _criterion_conflicts(recipe)
    if name == DEFAULT_OBJECTIVE:
        return
    objective = objective_class(name)
    for key, off in LOSS_KEYS.items():
        if attrgetter(key)(recipe) and key not in objective.reads:
            yield Diagnostic(key, f"does not apply to the objective {name}; set it to {off}", _RELATED)
    if not needs.is_model_parallel:
        message = (
            f"must be 1 under the objective {name}; use data parallelism, with zero_stage to save memory"
        )
        split = (key for key in _MODEL_PARALLEL_KEYS if getattr(training, key) > 1)
        yield from (Diagnostic(f"training.{key}", message, _RELATED) for key in split)
        if training.parallel_mode == "tensor_parallel":
            yield Diagnostic("training.parallel_mode", f"must be data_parallel under {name}", _RELATED)
    elif training.sequence_parallel_size > 1 and not objective.is_per_token:
        message = f"must be 1, as the objective {name} needs full sequences"
        yield Diagnostic("training.sequence_parallel_size", message, _RELATED)
    if (needs.reference or needs.reading == "prompts" or needs.has_score) and not training.train_from:
        message = f"is missing: the objective {name} improves a model that has been trained"
        yield Diagnostic("training.train_from", message, _RELATED)
    if needs.reading != "supervised" and training.masks_prompts is False:
        message = f"must be true, as the objective {name} never scores a prompt"
        yield Diagnostic("training.zero_out_prompt_loss", message, _RELATED)
    if needs.reading in ("preferences", "rankings", "labels"):
        columns = (
            "prompt, completion and label" if needs.reading == "labels" else "prompt, chosen and rejected"
        )
        message = f"is missing: the objective {name} reads a table, with the columns {columns}"
        files = (key for key, each in recipe.data.items() if not each.path)
        yield from (Diagnostic(("data", key, "path"), message, _RELATED) for key in files)


def _criterion_conflicts(recipe: RecipeKeys) -> Iterator[Diagnostic]:
    name, needs = recipe.objective.type, recipe.objective.needs
    known = [needs.criterion, *["accuracy"] * needs.has_score]
    if needs.reading == "supervised":
        known = ["ppl", "accuracy", *["loss"] * (name != DEFAULT_OBJECTIVE)]
    known += ["rewards/accuracies"] * (needs.reading == "preferences")
    if not needs.has_score:
        known += dict.fromkeys([*BUILT_IN_METRICS, *recipe.metrics])
    chosen = recipe.training.early_stopping_criteria
    if chosen is not None and chosen not in known and (needs.has_score or not is_code(chosen)):
        choices = f"choose from {', '.join(known)}" + ", or FILE.py:NAME" * (not needs.has_score)
        hint = "; ".join(filter(None, [did_you_mean(chosen, known), choices]))
        message = f"{chosen} cannot pick the best step under the objective {name}; {hint}"
        yield Diagnostic("training.early_stopping_criteria", message, (*_RELATED, "valid_metrics"))
    if needs.has_score and recipe.valid_metrics:
        yield Diagnostic("valid_metrics", "a reward model writes no text to score; leave it out", _RELATED)


def objective_warnings(recipe: RecipeKeys) -> Iterator[Diagnostic]:
    if (name := recipe.objective.type) == DEFAULT_OBJECTIVE:
        return
    objective, training, reason = objective_class(name), recipe.training, f"under the objective {name}"
    if objective.unit or "terms" in vars(objective):
        yield from under("training", training.unused(reason, "normalization"))
    if name == "distill" and not (recipe.objective.model_extra or {}).get("sft_weight"):
        yield from under("training", training.unused("without objective.sft_weight", "label_smoothing"))
    if not recipe.objective.needs.has_dropout:
        # Rates that come from `train_from` cannot be told from the recipe's, but for this one.
        yield from under("training", training.unused(f"{reason}, which has no dropout", "lora_dropout"))
