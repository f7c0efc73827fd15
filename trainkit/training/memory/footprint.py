"""`Footprint`: the memory that each rank of a run needs, computed from shapes alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from trainkit.adapters.frozen import attach_frozen, frozen_names, is_quantized
from trainkit.config.recipe import Recipe
from trainkit.config.sections.distributed import ParallelDims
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
from trainkit.training.model_setup import disable_fixed_gradients, fixed_names, sharded_frozen


@dataclass(frozen=True)
class FrozenCosts:
    """What an adapter's frozen base adds to each rank's memory and traffic.

    resident: the bytes on every rank. widened: those of the largest matrix, while it is dequantized or cast.
    `blocks` and `root` are the shapes that ZeRO stage 3 shards, as rows and the bytes of each.
    """

    resident: int
    widened: int
    blocks: list[Shapes]
    root: Shapes

    @classmethod
    def taken_from(
        cls, model: NativeModel, description: ModelDescription, training: TrainingConfig
    ) -> "FrozenCosts":
        """Also detaches the base from `model`, so that only its trained parameters remain."""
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
        sharded = self._costs(trained)
        largest = max(map(sharded.part, self.blocks), default=0)
        # One block computes while the next arrives, each beside the buffer that it came in.
        gathered = sharded.shards * 2 * (sharded.part(self.root) + 2 * largest)
        base = self.resident + sharded.local_elements + self.widened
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
    """The dtype in the Hugging Face config, so that no weights have to be downloaded."""
    config = description.lineage.config if description.lineage else {}
    named = config.get("dtype") or config.get("torch_dtype")
    return {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(str(named), torch.float32)


@dataclass(frozen=True)
class Footprint:
    """For the recipe's `world_size` ranks. `teacher` is the `lm_prior_model`."""

    recipe: Recipe
    description: ModelDescription
    device: torch.device
    teacher: StoredModel | None

    @cached_property
    def _trained_and_base(self) -> tuple[NativeModel, FrozenCosts | None]:
        model = meta_model(self.description)
        if self.description.adapter is None:
            return model, None
        return model, FrozenCosts.taken_from(model, self.description, self.recipe.training)

    @property
    def model(self) -> NativeModel:
        """The full model on the meta device, without the parameters of an adapter's base."""
        return self._trained_and_base[0]

    @property
    def base(self) -> FrozenCosts | None:
        return self._trained_and_base[1]

    @cached_property
    def costs(self) -> ModelParallelCosts:
        return ModelParallelCosts(self.recipe, self.model)

    @property
    def dims(self) -> ParallelDims:
        return self.costs.grid

    def trained_costs(self, costs: ModelParallelCosts) -> tuple[ModelParallelCosts, ModelParallelCosts]:
        """`costs` for the weights with a gradient (in a pipeline, all), and for those that are updated."""
        fixed = fixed_names(self.model, self.recipe)
        updated = replace(costs, left_out=fixed) if fixed else costs
        return costs if self.dims.pipeline > 1 else updated, updated

    def state(self, pipeline_rank: int, tensor_rank: int) -> dict[str, int]:
        """The bytes that do not depend on the batch, by purpose. Exact but for `gathered`."""
        training, (with_gradient, updated) = self.recipe.training, self.trained_costs(self.costs)
        costs, gradients = (each.state(pipeline_rank, tensor_rank) for each in (self.costs, with_gradient))
        shapes: Mapping[str, Sequence[int]] = updated.shapes_of(pipeline_rank, tensor_rank)
        local, stored = costs.local_elements, costs.stored
        shards = {name: [-(-rows // costs.shards), *rest] for name, (rows, *rest) in shapes.items()}
        held = {
            "weights": local * stored,
            "gradients": gradients.local_elements * stored,
            "optimizer": sum(state_bytes(training, shape, stored, name) for name, shape in shards.items()),
            "average": local * 4 if training.average_decay else 0,
            "gathered": costs.gathered_bytes(),
        }
        if self.device.type == "cpu" and self.dims.ranks > 1 and self._saves_midway:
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
        training, dims, model = self.recipe.training, self.dims, meta_model(self.description)
        disable_fixed_gradients(model, self.recipe)
        layers = LayerCosts(training, self.device, dims.tensor, dims.sequence)
        return [
            Activations(model, self.costs.stages_of(rank), layers, self._in_flight(rank), dims.ranks == 1)
            for rank in range(dims.pipeline)
        ]

    @cached_property
    def _states(self) -> list[int]:
        """By pipeline rank. The first tensor-parallel rank has the largest shards."""
        return [sum(self.state(rank, 0).values()) for rank in range(self.dims.pipeline)]

    @property
    def state_bytes(self) -> int:
        """The total of `state` on the rank that has most."""
        return max(self._states)

    @property
    def micro_batches(self) -> int:
        """A rank's micro-batches in the largest step."""
        return -(-max(self.recipe.training.step_sizes) // self.dims.data)

    @property
    def blocks(self) -> int:
        return max(len(each.blocks) for each in self.activations)

    def pass_bytes(self, lengths: Lengths, passes: int) -> NDArray[np.float64]:
        """[blocks + 1]: what one of a step's `passes` adds to `state_bytes`, by the blocks checkpointed."""
        peaks = [each.peaks(lengths, passes) for each in self.activations]
        totals = [
            state + np.pad(peak, (0, self.blocks + 1 - len(peak)), "edge")
            for state, peak in zip(self._states, peaks, strict=True)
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
        ranks = self.dims.pipeline
        ahead = {
            "1f1b": ranks - pipeline_rank,
            "gpipe": np.inf,
            "interleaved": ranks - pipeline_rank + (ranks - 1) / 2,
        }
        return ahead[self.recipe.training.pipeline_schedule] if ranks > 1 else 1
