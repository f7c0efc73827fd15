"""Gives a run's model its values: the frozen base, the first weights, and any state that is restored."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from trainkit.adapters.adapting import Frozen, first_values, frozen_names, is_quantized
from trainkit.adapters.packing import Packed
from trainkit.checkpoint.state import TrainingState
from trainkit.config.training import TrainingConfig
from trainkit.formats.description import ModelDescription
from trainkit.formats.opening import StoredModel, base_weights
from trainkit.formats.weights import Fitted, Weights, held_weight, skeleton
from trainkit.model.initialisation import first_weights
from trainkit.model.products import product
from trainkit.optim.averaging import WeightAverage
from trainkit.optim.muon import MatrixWork
from trainkit.optim.optimizer import Optimizer
from trainkit.parallel.passes import Passes
from trainkit.runs.folder import STATE_FOLDER, RunFolder
from trainkit.training.freezing import fixed_names
from trainkit.training.kept_state import state_folder
from trainkit.training.new_vocabulary import RowsByToken
from trainkit.training.preparation import Setup
from trainkit.training.pretrained_rows import pretrained_rows

logger = logging.getLogger(__name__)

# The groups of a checkpoint's tensors that a new run takes, by `reset_optim`.
_KEPT_GROUPS = {
    "none": ("weights", "optimizer", "average"),
    "states": ("weights", "average"),
    "keep_states": ("weights", "optimizer"),
}


@dataclass(frozen=True)
class Base:
    """The weights under an adapter, and the description of a model that records their fingerprint."""

    weights: Weights
    description: ModelDescription
    stored: StoredModel

    @classmethod
    def open(cls, setup: Setup) -> "Base":
        description, parent = setup.description, setup.parentage.parent
        assert parent and description.adapter
        stored = parent.base() if parent.description.adapter else parent
        weights, fingerprint = base_weights(stored, description, parent.name)
        adapter = replace(description.adapter, base=stored.name, base_fingerprint=fingerprint)
        return cls(weights, replace(description, adapter=adapter), stored)

    def keep_in(self, run: RunFolder) -> None:
        """A step of another run may be pruned by that run, so this one holds on to its model."""
        assert self.description.adapter and self.description.adapter.base_fingerprint
        if self.stored.step_folder:
            run.keep_base(self.stored.folder, self.description.adapter.base_fingerprint)

    def resident(self, model: nn.Module, sharded: Iterable[str], device: torch.device) -> Frozen:
        """The frozen weights that every rank holds whole. They are read and packed one at a time."""
        assert self.description.adapter
        adaptation, skipped = self.description.adapter.adaptation, set(sharded)
        frozen = {
            name: held_weight(self.weights, name, adaptation, device)
            for name in frozen_names(model)
            if name not in skipped
        }
        if packed := [each for each in frozen.values() if isinstance(each, Packed)]:
            bits = 8 * sum(each.nbytes for each in packed) / sum(each.shape.numel() for each in packed)
            done = f"Quantized {len(packed)} layers to {adaptation.quant_type}"
            done = done if adaptation.quantized else f"{len(packed)} layers of the base stay packed"
            logger.info("%s: %.2f bits a weight", done, bits)
        return frozen


def sharded_frozen(
    model: nn.Module, description: ModelDescription, training: TrainingConfig, ranks: int
) -> list[str]:
    """The frozen weights that stay parameters, for ZeRO's stage 3 to divide: the unpacked matrices."""
    if description.adapter is None or training.zero_stage < 3 or training.shards(ranks) == 1:
        return []
    adaptation = description.adapter.adaptation
    return [
        name
        for name in frozen_names(model)
        if model.get_parameter(name).ndim > 1
        and not is_quantized(name, adaptation)
        and not description.scheme_of(name)
    ]


def training_state(setup: Setup, passes: Passes, base: Base | None, frozen: Frozen) -> TrainingState:
    """Weights -> optimizer -> restored state."""
    training, layout = setup.recipe.training, passes.layout
    # Under another vocabulary, the tensors of `train_from`'s state have other rows.
    kept = None if training.update_vocab else setup.parentage.state
    layout.fixed = fixed_names(skeleton(setup.description), setup.recipe)
    if base:
        for name in (each for each in layout.local if each not in layout.trained):
            layout.fill(name, base.weights.read(name))
    if not (setup.saved or kept):
        for name, values in _first_weights(setup, base, list(layout.trained)):
            layout.fill(name, values)
    average = WeightAverage(layout.trained, training.average_decay, training.average_every)
    dtype = torch.bfloat16 if training.compute_dtype == "bf16" else torch.float32
    work = MatrixWork(layout.wholes(), product, dtype)
    optimizer = Optimizer(layout.stepped, training, training.lora_plus_ratio, work)
    state = TrainingState(passes.model, layout, optimizer, average, frozen)
    if setup.saved:
        state.restore(setup.saved.path / STATE_FOLDER)
    elif kept:
        assert setup.parentage.parent
        with state_folder(setup.parentage.parent, kept, setup.run.path, setup.team.control) as folder:
            state.restore(folder, _KEPT_GROUPS[training.reset_optim])
    return state


def _first_weights(setup: Setup, base: Base | None, names: list[str]) -> Iterable[tuple[str, Tensor]]:
    recipe, description, parent = setup.recipe, setup.description, setup.parentage.parent
    if parent is None:
        rule = recipe.training.param_init_method, recipe.training.param_init, recipe.seed
        rows, drawn = (
            pretrained_rows(recipe.training, description),
            first_weights(skeleton(description), *rule, names),
        )
        return ((name, rows[name].put_in(values) if name in rows else values) for name, values in drawn)
    if base is None:
        return _inherited_weights(setup, parent, names)
    fresh = first_values(skeleton(description), names, base.weights.read, recipe.seed)
    if parent.description.adapter is None:
        return fresh
    earlier = parent.own_weights()
    stored = set(earlier.outlines)
    return ((name, earlier.read(name) if name in stored else values) for name, values in fresh)


def _inherited_weights(setup: Setup, parent: StoredModel, names: list[str]) -> Iterable[tuple[str, Tensor]]:
    """An estimator that the parent lacks is drawn by each layer's own rule."""
    description, before, weights = setup.description, parent.description.folded, parent.weights()
    if setup.recipe.training.update_vocab:
        weights = RowsByToken(weights, before.codec, description.codec)
    has_estimator = before.architecture.add_estimator
    wanted = description.architecture if has_estimator else description.architecture.without_estimator
    weights = Fitted(weights, before.architecture, replace(description, architecture=wanted))
    yield from ((name, weights.read(name)) for name in names if name in weights.outlines)
    new = [name for name in names if name not in weights.outlines]
    yield from first_weights(skeleton(description), "uniform", 0, setup.recipe.seed, new)
