"""Settles what `compute_dtype: auto` stands for."""

from trainkit.config.recipe import Recipe
from trainkit.peers import DistContext
from trainkit.runs.folder import SavedStep


def with_compute_dtype(recipe: Recipe, saved: SavedStep | None, world: DistContext) -> Recipe:
    """A run keeps the type that it began in, on any device. All ranks call it."""
    training = recipe.training
    if training.compute_dtype != "auto":
        return recipe
    if saved:
        chosen = saved.manifest.recipe["training"]["compute_dtype"]
    else:
        is_possible = training.device != "cpu" and _has_bf16_gpu(recipe, world.local_rank)
        chosen = "bf16" if all(world.control.gather(is_possible)) else "fp32"
    return recipe.model_copy(update={"training": training.model_copy(update={"compute_dtype": chosen})})


def _has_bf16_gpu(recipe: Recipe, local_rank: int) -> bool:
    # Imported late, so that a run on the CPU still finds its errors before torch loads.
    from trainkit.model.placement import has_bf16_units
    from trainkit.training.placing import training_device

    device = training_device(recipe.training, local_rank)
    return device.type != "cpu" and has_bf16_units(device)
