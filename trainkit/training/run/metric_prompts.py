"""Gives a run's validation sets the prompts that its metrics score, and checks both before it starts."""

import logging
from collections.abc import Sequence

from trainkit.config.recipe import Recipe
from trainkit.data.corpus.index import cache_folder
from trainkit.data.eval_set import EvalSet
from trainkit.errors import UserError
from trainkit.formats.description import ModelDescription

logger = logging.getLogger(__name__)


def add_prompts(recipe: Recipe, description: ModelDescription, eval_sets: Sequence[EvalSet]) -> None:
    """The first of `eval_sets` picks the best step."""
    if not (recipe.metrics and eval_sets):
        return
    from trainkit.evaluation import read_prompts  # It loads torch.

    texts = [each for each in eval_sets if each.corpus.is_running_text or each.corpus.layout == "lines"]
    if len(texts) == len(eval_sets) or (eval_sets[0] in texts and recipe.criterion in recipe.metrics):
        corpus, names = texts[0].corpus, ", ".join(recipe.metrics)
        fault = f"{corpus.describe_files()} holds {corpus.layout}, and no prompts for {names}"
        raise UserError(f"corpus {corpus.name}: {fault}; use a table of prompts, or path_src with path_tgt")
    inference, cache = description.inference, cache_folder(recipe.cache_dir)
    for each in eval_sets:
        if each in texts:
            logger.info("corpus %s has no prompts, so valid_metrics do not score it", each.corpus.name)
        else:
            each.prompts = read_prompts(
                each.corpus, description, inference, recipe.metrics, cache, "valid_metrics"
            )
