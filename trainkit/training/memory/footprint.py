"""All that each rank of a run holds, worked out from shapes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from trainkit.adapters import attach_frozen, frozen_names, is_quantized
from trainkit.config.recipe import Recipe
from trainkit.config.sections.training import TrainingConfig
from trainkit.formats.description import ModelDescription
from trainkit.formats.opening import StoredModel
from trainkit.formats.weights import meta_model
from trainkit.kernels.quantized import packed_bytes
from trainkit.models.transformer import NativeModel
from trainkit.optim.optimizer import state_bytes
from trainkit.parallel.costs import ModelParallelCosts
from trainkit.parallel.data.comm import DataParallelCosts, Shapes
from trainkit.training.memory.activations import Activations, LayerCosts, Lengths
from trainkit.training.model_setup import fixed_names, sharded_frozen, spare_gradients

# What the frozen base under an adapter adds to each rank's memory and traffic.


@dataclass(frozen=True)
class FrozenCosts:
    """resident: the bytes on every rank. widened: those of the largest matrix, while it is unpacked.

    `blocks` and `root` are the shapes of what ZeRO's stage 3 divides, as rows and the bytes of each.
    """

    resident: int
    widened: int
    blocks: list[Shapes]
    root: Shapes

    @classmethod
    def taken_from(
        cls, model: NativeModel, description: ModelDescription, training: TrainingConfig
    ) -> "FrozenCosts":
        """Leaves `model` with its trained parameters alone."""
        stored = _stored_type(description)
        frozen = {name: model.get_parameter(name).detach() for name in frozen_names(model)}
        units: dict[str, list[tuple[int, int]]] = {"": []}
        for name in (sharded := sharded_frozen(model, description, training, training.world_size)):
            block = ".".join(name.split(".")[:3]) if ".layers." in name else ""
            units.setdefault(block, []).append((len(frozen[name]), frozen[name].shape[1] * stored.itemsize))
        attach_frozen(model, frozen)
        packed = {
            name: size
            for name, each in frozen.items()
            if (size := _packed_size(description, name, each.shape))
        }
        resident = [
            packed.get(name, each.numel() * stored.itemsize)
            for name, each in frozen.items()
            if name not in sharded
        ]
        computed = training.torch_compute_dtype
        # A packed matrix passes through fp32.
        widened = [
            each.numel() * (computed.itemsize + 4 * (computed != torch.float32) * (name in packed))
            for name, each in frozen.items()
            if name in packed or stored != computed
        ]
        root = units.pop("")
        return cls(sum(resident), max(widened, default=0), list(units.values()), root)

    def held_with(self, held: dict[str, int], trained: DataParallelCosts) -> dict[str, int]:
        own = self._costs(trained)
        largest = max(map(own.part, self.blocks), default=0)
        # One block computes while the next arrives, each beside the buffer that it came in.
        gathered = own.shards * 2 * (own.part(self.root) + 2 * largest)
        base = self.resident + own.local_elements + self.widened
        return {"base": base, **held, "gathered": held["gathered"] + gathered}

    def sent_bytes(self, trained: DataParallelCosts) -> int:
        return self._costs(trained).traffic_bytes()["weights"]

    def _costs(self, trained: DataParallelCosts) -> DataParallelCosts:
        return replace(trained, blocks=self.blocks, root=self.root, root_by_stage=self.root, stored=1)


def _packed_size(description: ModelDescription, name: str, shape: torch.Size) -> int | None:
    assert description.adapter
    adaptation, scheme = description.adapter.adaptation, description.scheme_of(name)
    if is_quantized(name, adaptation):
        if adaptation.quant_type.startswith("bnb"):
            return packed_bytes(shape, adaptation.quant_type, double=adaptation.double_quantize)
        scheme = adaptation.scheme(shape[1])
    if scheme is None:
        return None
    if scheme.kind != "groups":
        return packed_bytes(shape, "bnb_8bit" if scheme.bits == 8 else "bnb_NF4", double=False)
    # A scale of two bytes and a zero of one.
    return shape.numel() * scheme.bits // 8 + 3 * shape.numel() // (scheme.group_size or shape[1])


def _stored_type(description: ModelDescription) -> torch.dtype:
    """As the published config says, so that no weights have to be fetched."""
    config = description.lineage.config if description.lineage else {}
    named = config.get("dtype") or config.get("torch_dtype")
    return {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(str(named), torch.float32)


@dataclass(frozen=True)
class Footprint:
    """On the recipe's `world_size` ranks. `outline` makes the whole model on the meta device.

    An adapter's `description` says how its base is held. `teacher` is the `lm_prior_model`.
    """

    recipe: Recipe
    outline: Callable[[], NativeModel]
    description: ModelDescription | None
    device: torch.device
    teacher: StoredModel | None = None

    @classmethod
    def of(
        cls, recipe: Recipe, description: ModelDescription, device: torch.device, teacher: StoredModel | None
    ) -> "Footprint":
        return cls(recipe, lambda: meta_model(description), description, device, teacher)

    @cached_property
    def _trained_and_base(self) -> tuple[NativeModel, FrozenCosts | None]:
        model, description = self.outline(), self.description
        if description is None or description.adapter is None:
            return model, None
        return model, FrozenCosts.taken_from(model, description, self.recipe.training)

    @property
    def model(self) -> NativeModel:
        """Without the parameters of an adapter's base."""
        return self._trained_and_base[0]

    @property
    def base(self) -> FrozenCosts | None:
        return self._trained_and_base[1]

    @cached_property
    def splits(self) -> ModelParallelCosts:
        return ModelParallelCosts(self.recipe, self.model)

    def views(self, splits: ModelParallelCosts) -> tuple[ModelParallelCosts, ModelParallelCosts]:
        """Of the weights that get a gradient, as frozen ones do in a pipeline, and of those that move."""
        fixed = fixed_names(self.model, self.recipe)
        stepped = replace(splits, left_out=fixed) if fixed else splits
        return splits if splits.grid.pipeline > 1 else stepped, stepped

    def state(self, pipeline_rank: int, tensor_rank: int) -> dict[str, int]:
        """What does not depend on the batch, by purpose. Exact but for `gathered`."""
        training, (derived, stepped) = self.recipe.training, self.views(self.splits)
        costs, gradients = (each.state(pipeline_rank, tensor_rank) for each in (self.splits, derived))
        moved: Mapping[str, Sequence[int]] = stepped.shapes_of(pipeline_rank, tensor_rank)
        own, stored = costs.local_elements, costs.stored
        shards = {name: [-(-rows // costs.shards), *rest] for name, (rows, *rest) in moved.items()}
        held = {
            "weights": own * stored,
            "gradients": gradients.local_elements * stored,
            "optimizer": sum(state_bytes(training, shape, stored, name) for name, shape in shards.items()),
            "average": own * 4 if training.average_decay else 0,
            "gathered": costs.gathered_bytes(),
        }
        if self.device.type == "cpu" and self.splits.grid.ranks > 1 and self._saves_midway:
            # Each rank writes a copy of its share of a checkpoint while training goes on.
            saved = held["weights"] + held["optimizer"] + held["average"]
            held["saving"] = saved * costs.shards // costs.ranks
        if self.teacher:
            held["prior"] = sum(
                each.nbytes for each in meta_model(self.teacher.description.folded).parameters()
            )
        return self.base.held_with(held, costs) if self.base else held

    @cached_property
    def activations(self) -> list[Activations]:
        """By pipeline rank."""
        training, grid, model = self.recipe.training, self.splits.grid, self.outline()
        spare_gradients(model, self.recipe)
        layers = LayerCosts(training, self.device, grid.tensor, grid.sequence)
        return [
            Activations(model, self.splits.stages_of(rank), layers, self._in_flight(rank), grid.ranks == 1)
            for rank in range(grid.pipeline)
        ]

    @cached_property
    def _states(self) -> list[int]:
        """By pipeline rank. The first rank of a tensor split has the largest cuts."""
        return [sum(self.state(rank, 0).values()) for rank in range(self.splits.grid.pipeline)]

    @property
    def state_bytes(self) -> int:
        """On the rank that has most."""
        return max(self._states)

    @property
    def micro_batches(self) -> int:
        """Of a rank, in the largest step."""
        return -(-max(self.recipe.training.step_sizes) // self.splits.grid.data)

    @property
    def blocks(self) -> int:
        return max(len(each.blocks) for each in self.activations)

    def pass_bytes(self, lengths: Lengths, passes: int) -> NDArray[np.float64]:
        """[blocks + 1]: what one of a step's `passes` adds to `state_bytes`, by the blocks checkpointed."""
        peaks = [each.peaks(lengths, passes) for each in self.activations]
        totals = [
            state + np.pad(own, (0, self.blocks + 1 - len(own)), "edge")
            for state, own in zip(self._states, peaks, strict=True)
        ]
        return np.max(totals, axis=0) - self.state_bytes

    @property
    def _saves_midway(self) -> bool:
        training = self.recipe.training
        best = training.valid_steps * self.recipe.validates
        first = min(
            filter(None, (training.save_checkpoint_steps, training.keep_checkpoint_every, best)),
            default=np.inf,
        )
        return bool(training.save_checkpoint_minutes) or first < (training.step_limit or np.inf)

    def _in_flight(self, pipeline_rank: int) -> float:
        ranks = self.splits.grid.pipeline
        ahead = {
            "1f1b": ranks - pipeline_rank,
            "gpipe": np.inf,
            "interleaved": ranks - pipeline_rank + (ranks - 1) / 2,
        }
        return ahead[self.recipe.training.pipeline_schedule] if ranks > 1 else 1
