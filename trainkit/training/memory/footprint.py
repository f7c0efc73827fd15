"""`Footprint`: the memory that each rank of a run needs, computed from shapes alone."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from trainkit.adapters.frozen import frozen_names, is_quantized, trainable_meta_tensors
from trainkit.adapters.packing import packable_layers
from trainkit.adapters.shards import divides_blocks
from trainkit.config.recipe import Recipe
from trainkit.config.sections.distributed import ParallelDims
from trainkit.formats.description import ModelDescription
from trainkit.formats.model_folder import auto_compute_type
from trainkit.formats.opening import StoredModel
from trainkit.formats.weights import meta_model
from trainkit.kernels.device import teacher_dtype
from trainkit.kernels.packed import packs
from trainkit.kernels.quantized import packed_bytes
from trainkit.models.base import Model
from trainkit.models.transformer import NativeModel
from trainkit.optim.optimizer import state_bytes
from trainkit.parallel.costs import ModelParallelCosts
from trainkit.parallel.data.comm import DataParallelCosts, Shapes
from trainkit.parallel.expert import check_experts_alike, keep_experts
from trainkit.parallel.tensor import local_range
from trainkit.records import Batch, token_counts
from trainkit.rewards import open_reward_model
from trainkit.training.memory.activations import Activations, LayerCosts, Lengths
from trainkit.training.model_setup import disable_fixed_gradients, fixed_names, sharded_frozen

if TYPE_CHECKING:
    from trainkit.training.memory.backend import BackendActivations


@dataclass(frozen=True)
class FrozenCosts:
    """What an adapter's frozen base adds to a rank's memory and traffic.

    resident: the bytes that it holds, with a second copy of what is packed for sampling.
    widened: those of the largest matrix, while it is dequantized or cast.
    `blocks`, `experts` and `root` are the shapes that ZeRO stage 3 shards, as rows and the bytes of each.
    """

    resident: int
    widened: int
    blocks: list[Shapes]
    experts: list[Shapes]
    root: Shapes

    @classmethod
    def of(
        cls,
        description: ModelDescription,
        costs: ModelParallelCosts,
        device: torch.device,
        pipeline_rank: int,
        tensor_rank: int,
    ) -> "FrozenCosts":
        """`costs` are those of the base alone."""
        training, as_stored = costs.recipe.training, _stored_type(description)
        computed, shapes = training.torch_compute_dtype, costs.shapes_of(pipeline_rank, tensor_rank)
        sharded = set(sharded_frozen(costs.model, description, training, training.world_size))
        units: dict[str, list[tuple[int, int]]] = {"": []}
        of_experts: dict[str, list[tuple[int, int]]] = {}
        decoded = set(packable_layers(costs.model).values() if costs.recipe.objective.needs.samples else ())
        resident, widened = 0, 0
        for name, shape in shapes.items():
            size, stored = (
                math.prod(shape),
                training.storage_dtype if name in costs.model.uncast else as_stored,
            )
            if packed := _packed_shard(description, costs, name, torch.Size(shape), tensor_rank):
                held, size = packed
                resident += held
            elif name in sharded:
                block = found[0] if (found := re.match(r".*?\.\d+\.", name)) else ""
                unit = (of_experts if name in costs.expert_peers else units).setdefault(block, [])
                unit.append((shape[0], math.prod(shape[1:]) * stored.itemsize))
            else:
                resident += (
                    size * stored.itemsize * (2 if name in decoded and packs(stored, computed, device) else 1)
                )
            if packed or stored != computed:  # A packed matrix passes through fp32.
                widened = max(
                    widened, size * (computed.itemsize + 4 * bool(packed and computed != torch.float32))
                )
        root = units.pop("")
        return cls(resident, widened, list(units.values()), list(of_experts.values()), root)

    def held_with(self, held: dict[str, int], trained: DataParallelCosts) -> dict[str, int]:
        sharded = self._costs(trained)
        largest = max(map(sharded.part, self.blocks), default=0)
        # One block computes while the next arrives, each beside the buffer that it came in.
        gathered = sharded.shards * 2 * (sharded.part(self.root) + 2 * largest)
        if (experts := sharded.experts) and experts.shards > 1:
            gathered += experts.shards * 4 * max(map(experts.part, self.experts), default=0)
        base = self.resident + sharded.local_elements + self.widened
        return {"base": base, **held, "gathered": held["gathered"] + gathered}

    def sent_bytes(self, trained: DataParallelCosts) -> int:
        return self._costs(trained).traffic_bytes()["weights"]

    def _costs(self, trained: DataParallelCosts) -> DataParallelCosts:
        experts = trained.experts and replace(trained.experts, blocks=self.experts, stored=1)
        return replace(
            trained, blocks=self.blocks, root=self.root, root_by_stage=self.root, stored=1, experts=experts
        )


def _packed_shard(
    description: ModelDescription, costs: ModelParallelCosts, name: str, shape: torch.Size, tensor_rank: int
) -> tuple[int, int] | None:
    """Of a quantized weight: the bytes that hold a rank's `shape` of it, and how many values they have."""
    assert description.adapter
    adaptation, scheme, full = (
        description.adapter.adaptation,
        description.scheme_of(name),
        costs.model.get_parameter(name).shape,
    )
    quant_type = adaptation.quant_type if is_quantized(name, adaptation) else ""
    scheme = adaptation.scheme(full[1]) if quant_type.startswith("awq") else scheme
    if scheme and scheme.kind == "groups":
        block = scheme.group_size or full[1]
    elif scheme or quant_type:
        quant_type = quant_type or ("bnb_8bit" if scheme and scheme.bits == 8 else "bnb_NF4")
        block = 1 if quant_type == "bnb_8bit" else 64
    else:
        return None
    if shape != full:
        dimension = int(shape[1] != full[1])
        part = local_range(full[dimension], tensor_rank, costs.grid.tensor)
        shape = shape if divides_blocks(full[1], block, dimension, part) else full
    if scheme and scheme.kind == "groups":  # A scale of two bytes and a zero of one.
        return shape.numel() * scheme.held_bits // 8 + 3 * shape.numel() // block, shape.numel()
    return packed_bytes(shape, quant_type, double=adaptation.double_quantize and shape == full), shape.numel()


def _stored_type(description: ModelDescription) -> torch.dtype:
    """The dtype in the Hugging Face config, so that no weights have to be downloaded."""
    config = description.lineage.config if description.lineage else {}
    named = config.get("dtype") or config.get("torch_dtype")
    return {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(str(named), torch.float32)


def _inference_bytes(model: StoredModel, dtype: torch.dtype) -> int:
    """The most that its weights take. Quantized ones stay so."""
    description = model.description
    return sum(
        each.numel()
        * (scheme.held_bits if (scheme := description.scheme_of(name)) else 8 * dtype.itemsize)
        // 8
        for name, each in meta_model(description.folded).named_parameters()
    )


@dataclass(frozen=True)
class Footprint:
    """For the recipe's `world_size` ranks. `teacher` is the model to distil, or the `lm_prior_model`."""

    recipe: Recipe
    description: ModelDescription
    device: torch.device
    teacher: StoredModel | None

    @cached_property
    def model(self) -> Model:
        """The model on the meta device, with one expert-parallel rank's experts."""
        model, expert_ranks = meta_model(self.description), self.recipe.training.expert_parallel_size
        check_experts_alike(self.description, expert_ranks)
        keep_experts(model, 0, expert_ranks)
        return model

    @cached_property
    def costs(self) -> ModelParallelCosts:
        """Without an adapter's base."""
        return ModelParallelCosts(self.recipe, self.model, left_out=frozenset(frozen_names(self.model)))

    def base(self, pipeline_rank: int, tensor_rank: int) -> FrozenCosts | None:
        if self.description.adapter is None:
            return None
        return FrozenCosts.of(self.description, self._base_costs, self.device, pipeline_rank, tensor_rank)

    @cached_property
    def _base_costs(self) -> ModelParallelCosts:
        return replace(self.costs, left_out=frozenset(trainable_meta_tensors(self.model)))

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
        shards = {
            name: [-(-rows // self.costs.shards_of(name)), *rest] for name, (rows, *rest) in shapes.items()
        }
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
            held["saving"] = int(saved * costs.written_elements / max(1, local))
        needs = self.recipe.objective.needs
        if self.teacher:
            held["teacher" if needs.teacher else "prior"] = self._teacher_bytes
        if needs.reward_models:
            held["reward_models"] = self._reward_model_bytes
        if needs.reference == "weights":
            held["reference"] = held["weights"]
        if (needs.reference or needs.samples) and training.zero_stage in (1, 2):
            held["gathered"] = max(held["gathered"], held["weights"] * training.shards(self.dims.holders))
        base = self.base(pipeline_rank, tensor_rank)
        return base.held_with(held, costs) if base else held

    @cached_property
    def _teacher_bytes(self) -> int:
        assert self.teacher
        return _inference_bytes(self.teacher, teacher_dtype(self.recipe.training, self.device))

    @cached_property
    def _reward_model_bytes(self) -> int:
        models = map(open_reward_model, self.recipe.objective.needs.reward_models)
        return sum(_inference_bytes(each, auto_compute_type(each, self.device)) for each in models)

    def rollout_bytes(self, batch: Batch) -> int:
        """The KV cache and logits of sampling all of a micro-batch's sequences at once."""
        stack, needs = self.description.architecture.decoder, self.recipe.objective.needs
        replies = token_counts(batch, "supervised")
        prompt = (batch.target_lengths - replies).max()
        source = 0 if batch.source_lengths is None else batch.source_lengths.max()
        shares = (
            needs.samples > 1
            and isinstance(self.model, NativeModel)
            and not any(self.model.decoder.config.windows)
        )
        # What grows does so by half, whenever it is full.
        slots = 1.5 * replies.max() + ((prompt + source) / needs.samples if shares else 1.5 * prompt + source)
        width = self.recipe.training.torch_compute_dtype.itemsize
        cache = 2 * stack.layers * stack.key_heads * stack.head_width * width * slots
        return round(len(batch.target_lengths) * (cache + 16 * self.description.codec.sizes[1]))

    @cached_property
    def activations(self) -> "Sequence[Activations | BackendActivations]":
        """By pipeline rank."""
        training, dims, model = self.recipe.training, self.dims, meta_model(self.description)
        disable_fixed_gradients(model, self.recipe)
        layers = LayerCosts(training, self.device, dims.tensor, dims.sequence)
        if not isinstance(model, NativeModel):
            from trainkit.training.memory.backend import BackendActivations  # It loads transformers.

            return [BackendActivations(cast(Any, model), layers, self.recipe.context_length)]
        return [
            Activations(model, self.costs.stages_of(rank), layers, self._in_flight(rank), dims.ranks == 1)
            for rank in range(dims.pipeline)
        ]

    @property
    def draws_by_shape(self) -> bool:
        """Whether transformers draws random numbers for the model, which depend on the shapes of a pass."""
        return any(not isinstance(each, Activations) and each.saved.is_random for each in self.activations)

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
