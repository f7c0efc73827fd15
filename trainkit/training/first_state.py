"""Gives a run's model its values: the frozen base, the first weights, and any state that is restored."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from trainkit.adapters.adapting import Frozen, frozen_names, init_adapter_weights, is_quantized
from trainkit.adapters.packing import QuantizedWeight
from trainkit.checkpoint.state import TrainingState
from trainkit.config.training import TrainingConfig
from trainkit.formats.description import ModelDescription
from trainkit.formats.opening import StoredModel, base_weights
from trainkit.formats.weights import ResizedWeights, Weights, held_weight, meta_model
from trainkit.model.initialisation import init_weights
from trainkit.model.products import matmul_nt
from trainkit.optim.averaging import WeightAverage
from trainkit.optim.muon import MatrixWork
from trainkit.optim.optimizer import Optimizer
from trainkit.parallel.passes import StepRunner
from trainkit.runs.folder import STATE_FOLDER, RunFolder
from trainkit.training.freezing import fixed_names
from trainkit.training.kept_state import state_folder
from trainkit.training.new_vocabulary import RemappedVocabulary
from trainkit.training.preparation import ResolvedRun
from trainkit.training.pretrained_rows import pretrained_rows

logger = logging.getLogger(__name__)

# The groups of a checkpoint's tensors that a new run takes, by `reset_optim`.
_KEPT_GROUPS = {
    "none": ("weights", "optimizer", "average"),
    "states": ("weights", "average"),
    "keep_states": ("weights", "optimizer"),
}


@dataclass(frozen=True)
class FrozenBase:
    """The weights under an adapter, and the description of a model that records their fingerprint."""

    weights: Weights
    description: ModelDescription
    stored: StoredModel

    @classmethod
    def open(cls, resolved: ResolvedRun) -> "FrozenBase":
        description, parent = resolved.description, resolved.init_from.parent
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
        if packed := [each for each in frozen.values() if isinstance(each, QuantizedWeight)]:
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


def training_state(
    resolved: ResolvedRun, passes: StepRunner, base: FrozenBase | None, frozen: Frozen
) -> TrainingState:
    """Weights -> optimizer -> restored state."""
    training, layout = resolved.recipe.training, passes.layout
    # Under another vocabulary, the tensors of `train_from`'s state have other rows.
    kept = None if training.update_vocab else resolved.init_from.state
    layout.fixed = fixed_names(meta_model(resolved.description), resolved.recipe)
    if base:
        for name in (each for each in layout.local if each not in layout.trained):
            layout.fill(name, base.weights.read(name))
    if not (resolved.saved or kept):
        for name, values in _first_weights(resolved, base, list(layout.trained)):
            layout.fill(name, values)
    average = WeightAverage(layout.trained, training.average_decay, training.average_every)
    dtype = torch.bfloat16 if training.compute_dtype == "bf16" else torch.float32
    work = MatrixWork(layout.wholes(), matmul_nt, dtype)
    optimizer = Optimizer(layout.stepped, training, training.lora_plus_ratio, work)
    state = TrainingState(passes.model, layout, optimizer, average, frozen)
    if resolved.saved:
        state.restore(resolved.saved.path / STATE_FOLDER)
    elif kept:
        assert resolved.init_from.parent
        with state_folder(
            resolved.init_from.parent, kept, resolved.run.path, resolved.world.control
        ) as folder:
            state.restore(folder, _KEPT_GROUPS[training.reset_optim])
    return state


def _first_weights(
    resolved: ResolvedRun, base: FrozenBase | None, names: list[str]
) -> Iterable[tuple[str, Tensor]]:
    recipe, description, parent = resolved.recipe, resolved.description, resolved.init_from.parent
    if parent is None:
        rule = recipe.training.param_init_method, recipe.training.param_init, recipe.seed
        rows, drawn = (
            pretrained_rows(recipe.training, description),
            init_weights(meta_model(description), *rule, names),
        )
        return ((name, rows[name].put_in(values) if name in rows else values) for name, values in drawn)
    if base is None:
        return _inherited_weights(resolved, parent, names)
    fresh = init_adapter_weights(meta_model(description), names, base.weights.read, recipe.seed)
    if parent.description.adapter is None:
        return fresh
    earlier = parent.native_weights()
    stored = set(earlier.meta_tensors)
    return ((name, earlier.read(name) if name in stored else values) for name, values in fresh)


def _inherited_weights(
    resolved: ResolvedRun, parent: StoredModel, names: list[str]
) -> Iterable[tuple[str, Tensor]]:
    """An estimator that the parent lacks is drawn by each layer's own rule."""
    description, before, weights = resolved.description, parent.description.folded, parent.weights()
    if resolved.recipe.training.update_vocab:
        weights = RemappedVocabulary(weights, before.codec, description.codec)
    has_estimator = before.architecture.add_estimator
    wanted = description.architecture if has_estimator else description.architecture.without_estimator
    weights = ResizedWeights(weights, before.architecture, replace(description, architecture=wanted))
    yield from ((name, weights.read(name)) for name in names if name in weights.meta_tensors)
    new = [name for name in names if name not in weights.meta_tensors]
    yield from init_weights(meta_model(description), "uniform", 0, resolved.recipe.seed, new)
