"""Each rank's memory and traffic under each kind of model parallelism, computed from shapes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np
from torch import nn

from trainkit.config.recipe import Recipe
from trainkit.config.sections.distributed import ParallelDims
from trainkit.models.base import Model
from trainkit.parallel.data.comm import DataParallelCosts, Shapes
from trainkit.parallel.expert import expert_peers
from trainkit.parallel.full_matrices import Axis, DenseAndExpertMatrices, ShardedMatrices, by_rows
from trainkit.parallel.sequence.attention import Bytes, attention_traffic
from trainkit.parallel.sequence.sharder import partition_batch, ulysses_size
from trainkit.parallel.stages import Part, Stage, holders_of, parameters_in, partition_stages
from trainkit.parallel.tensor import SOFTMAX_NUMBERS, TensorPlan
from trainkit.records import Batch
from trainkit.specs.block import MoESpec

_INT64 = 8

Measures = dict[tuple[str, str], Bytes]
"""By kind and stack, for each sequence rank: `tokens`, and a layer's bytes sent `forward` and `backward`."""


@dataclass(frozen=True)
class ModelParallelCosts:
    """The costs of a step of the largest size. `model` is not sharded, but has only one rank's experts.

    `samples` are micro-batches. If they `are_real`, one that gives a rank too many tokens is an error. The
    parameters that are `left_out` keep their stages, but cost nothing.
    """

    recipe: Recipe
    model: Model
    samples: Sequence[Batch] = ()
    are_real: bool = False
    left_out: frozenset[str] = frozenset()

    @cached_property
    def grid(self) -> ParallelDims:
        return self.recipe.training.parallel_dims(self.recipe.training.world_size)

    @cached_property
    def tensor_plan(self) -> TensorPlan:
        return TensorPlan.of(self.model.architecture)

    @cached_property
    def stages(self) -> list[Stage]:
        count = self.recipe.training.stages(self.grid.pipeline)
        return partition_stages(self.model, count, self.recipe.context_length)

    @cached_property
    def expert_peers(self) -> dict[str, list[str]]:
        return expert_peers(self.model)

    @property
    def expert_holders(self) -> int:
        """The number of ranks that hold the same experts."""
        return self.grid.holders // self.recipe.training.expert_parallel_size

    def shards_of(self, name: str) -> int:
        """The number of a parameter's ZeRO shards."""
        training = self.recipe.training
        return (training.expert_shards if name in self.expert_peers else training.shards)(self.grid.holders)

    @property
    def passes(self) -> int:
        training = self.recipe.training
        return training.scheduled(-(-max(training.step_sizes) // self.grid.data))

    @property
    def bubble(self) -> float:
        """The share of a step for which a pipeline's rank waits, if all stages take equally long."""
        waits, stages_each = self.grid.pipeline - 1, len(self.stages) // self.grid.pipeline
        real = -(-max(self.recipe.training.step_sizes) // self.grid.data)
        return waits / (real * stages_each + waits)

    @property
    def recomputes(self) -> frozenset[str]:
        return self.recipe.training.checkpointed_parts(self.grid.sequence)

    def stages_of(self, pipeline_rank: int) -> list[Stage]:
        return self.stages[pipeline_rank :: self.grid.pipeline]

    def state(self, pipeline_rank: int, tensor_rank: int) -> DataParallelCosts:
        """The costs of the weights and their gradients."""
        training, stages = self.recipe.training, self.stages_of(pipeline_rank)
        blocks = [self._names_in([path]) for stage in stages for path in stage.blocks]
        in_blocks = {name for block in blocks for name in block}
        outside = [
            name for stage in stages for name in self._names_in(stage.modules) if name not in in_blocks
        ]
        by_kind = [self._dense_and_expert_shapes(each, tensor_rank) for each in blocks]
        costs = DataParallelCosts(
            training.sharding,
            self.grid.holders,
            [dense for dense, _ in by_kind],
            self._shapes(list(dict.fromkeys(outside)), tensor_rank),
            self.passes,
            training.storage_dtype.itemsize,
            root_by_stage=self._shapes(outside, tensor_rank),
            stages=len(stages),
        )
        if training.expert_parallel_size == 1:
            return costs
        config = costs.config.model_copy(update={"shard_size": training.expert_shards(self.grid.holders)})
        units = [of_experts for _, of_experts in by_kind]
        experts = replace(
            costs, config=config, ranks=self.expert_holders, blocks=units, root=[], root_by_stage=[]
        )
        return replace(costs, experts=experts)

    def shapes_of(self, pipeline_rank: int, tensor_rank: int) -> dict[str, Sequence[int]]:
        """The shapes of those ranks' parameters, before ZeRO shards them."""
        held = (name for name, holders in self._holders.items() if pipeline_rank in holders)
        names = [name for name in held if name not in self.left_out]
        return dict(zip(names, self._shapes(names, tensor_rank), strict=True))

    def matrices(self, data_rank: int, sequence_rank: int, tensor_rank: int) -> DenseAndExpertMatrices:
        """What `ParallelState.matrices` returns on that rank, but without process groups."""
        grid, training = self.grid, self.recipe.training

        def among(rank: int, ranks: int, shards: int) -> ShardedMatrices:
            axes = (
                Axis(rank // shards, ranks // shards),
                Axis(rank % shards, shards, by_rows),
                Axis(tensor_rank, grid.tensor, self.tensor_plan.shard_dim),
            )
            return ShardedMatrices(self._full_shapes, [axis for axis in axes if axis.size > 1])

        rank, size = data_rank * grid.sequence + sequence_rank, training.expert_parallel_size
        return DenseAndExpertMatrices(
            among(rank, grid.holders, training.shards(grid.holders)),
            among(rank // size, self.expert_holders, training.expert_shards(grid.holders)),
            self.expert_peers,
        )

    def expert_bytes(self, pipeline_rank: int) -> Bytes:
        """What a rank sends to and from experts in a step, if all of them get equally many tokens."""
        training, sent = self.recipe.training, self._zeros()
        size, forward_passes = training.expert_parallel_size, 2 if self.recomputes & {"block", "ffn"} else 1
        for part in (part for stage in self.stages_of(pipeline_rank) for part in stage.parts):
            ffn = None if part.layer is None else self.model.architecture.blocks(part.stack)[part.layer].ffn
            if not isinstance(ffn, MoESpec):
                continue
            # [groups, ranks]: the rows that each rank has for every other.
            rows = self._step["tokens", part.stack].reshape(-1, size) * ffn.top_k / size
            leaving, returning = rows * (size - 1), rows.sum(1, keepdims=True) - rows
            states = (leaving + returning) * ffn.expert.width * training.torch_compute_dtype.itemsize
            seeds_and_counts = _INT64 * (leaving + self.passes * ffn.experts * (size - 1) / size)
            sent += (forward_passes * (states + seeds_and_counts) + states).reshape(sent.shape)
        return sent

    def traffic(self, pipeline_rank: int, tensor_rank: int, state: DataParallelCosts) -> dict[str, Bytes]:
        """What model parallelism adds to `state`'s traffic in a step, as [data ranks, sequence ranks]."""
        grid, training, stages = self.grid, self.recipe.training, self.stages_of(pipeline_rank)
        parts = [part for stage in stages for part in stage.parts]
        local = [name for name, holders in self._holders.items() if pipeline_rank in holders]
        replicated, of_experts = self._dense_and_expert_shapes(
            [name for name in local if self.tensor_plan.shard_dim(name) is None], tensor_rank
        )
        tied = self._shapes([name for name in local for _ in self._holders[name][1:]], tensor_rank)
        synced = state.part(replicated) + (state.experts.part(of_experts) if state.experts else 0)
        summed = sum(map(self._summed_bytes, parts)) + synced * state.stored
        scores = SOFTMAX_NUMBERS * 4 * self._step["tokens", "decoder"] * (not stages[-1].gives)
        zeros = self._zeros()
        each_pass = training.syncs_each_pass and state.shards == 1
        return {
            "tensor": (2 * summed / grid.tensor + scores) * (grid.tensor - 1),
            "pipeline": self.boundary_bytes(pipeline_rank),
            "tied_gradients": zeros + state.part(tied) * state.stored,
            "attention": sum(map(self._attention_bytes, parts), zeros),
            "sequence_gradients": zeros + each_pass * (self.passes - 1) * state.summing(grid.sequence),
        }

    def boundary_bytes(self, pipeline_rank: int) -> Bytes:
        """The activations sent forward and the gradients sent back. As much is received, all into buffers."""
        stacks, stored = self.model.architecture.stacks, self.recipe.training.storage_dtype.itemsize
        names = [name for stage in self.stages_of(pipeline_rank) for name in (*stage.takes, *stage.gives)]
        rows = (self._step["padded", name] * stacks[name].hidden_size for name in names)
        return sum(rows, self._zeros()) * stored

    def _shapes(self, names: Sequence[str], tensor_rank: int) -> Shapes:
        counted = (each for each in names if each not in self.left_out)
        return [
            self.tensor_plan.shard_shape(each, self._full_shapes[each], tensor_rank, self.grid.tensor)
            for each in counted
        ]

    def _dense_and_expert_shapes(self, names: Sequence[str], tensor_rank: int) -> tuple[Shapes, Shapes]:
        dense = [name for name in names if name not in self.expert_peers]
        of_experts = [name for name in names if name in self.expert_peers]
        return self._shapes(dense, tensor_rank), self._shapes(of_experts, tensor_rank)

    def _names_in(self, paths: Sequence[str]) -> list[str]:
        return list(dict.fromkeys(self._names[each] for each in parameters_in(self.model, paths)))

    @cached_property
    def _names(self) -> dict[nn.Parameter, str]:
        return {each: name for name, each in self.model.named_parameters()}

    @cached_property
    def _full_shapes(self) -> dict[str, Sequence[int]]:
        return {name: each.shape for each, name in self._names.items()}

    @cached_property
    def _holders(self) -> dict[str, list[int]]:
        return holders_of(self.model, self.stages, self.grid.pipeline)

    def _summed_bytes(self, part: Part) -> Bytes:
        """What tensor parallelism all-reduces: in the compute dtype forward, and as stored backward."""
        training = self.recipe.training
        stored, computed = training.storage_dtype.itemsize, training.torch_compute_dtype.itemsize
        each = stored * sum(path.endswith(("final_norm", ".embeddings")) for path in part.modules)
        statistics = 0
        if part.layer is not None:
            block, recomputes = self.model.architecture.blocks(part.stack)[part.layer], self.recomputes
            # A token has a row in each of its experts.
            last = block.ffn.top_k if isinstance(block.ffn, MoESpec) else 1
            rows = len(block.layers) - 1 + last
            # Activation checkpointing recomputes up to the last saved tensor, which is before a sublayer's
            # all-reduce. A block's last all-reduce is repeated only if what follows it saves a tensor.
            saves = max(training.dropout) or block.norm_position != "pre" or isinstance(block.ffn, MoESpec)
            again = rows - (not saves) if "block" in recomputes else 0
            again += last * ("ffn" in recomputes and isinstance(block.ffn, MoESpec))
            each += rows * stored + (rows + again) * computed
            # A norm across heads sums one fp32 number for each token, forward and backward.
            norms = [
                spec
                for spec in block.attention.modules().values()
                if (spec.kind, spec.tp) == ("norm", "colwise")
            ]
            statistics = 4 * len(norms) * (2 + bool(recomputes & {"block", "mha"}))
        width = self.model.architecture.stacks[part.stack].hidden_size
        return self._step["tokens", part.stack] * (width * each + statistics)

    def _attention_bytes(self, part: Part) -> Bytes:
        names = [part.stack, *["cross"] * (part.stack == "decoder")] if part.layer is not None else []
        forward_passes = 2 if self.recomputes & {"block", "mha"} else 1
        sent = (forward_passes * self._step["forward", name] + self._step["backward", name] for name in names)
        return sum(sent, self._zeros())

    @cached_property
    def _step(self) -> Measures:
        """The sums over a mean step, and the `padded` rows that cross a stage's end, as [data, sequence]."""
        training, data, measured = self.recipe.training, self.grid.data, self._measured
        size, sums = max(training.step_sizes), defaultdict[tuple[str, str], Bytes](self._zeros)
        steps = min(training.step_limit or len(measured), max(1, len(measured) // size))
        for step, data_rank in product(range(steps), range(min(data, size))):
            local = [measured[(step * size + at) % len(measured)] for at in range(data_rank, size, data)]
            for key in local[0]:
                sums[key][data_rank] += sum(each[key] for each in local) / steps
            for name in self.model.architecture.stacks:
                most = np.max([each["tokens", name] for each in local], axis=0).clip(1)
                sums["padded", name][data_rank] += most * self.passes / steps
        return sums

    @cached_property
    def _measured(self) -> list[Measures]:
        return list(map(self._measures, self.samples))

    def _measures(self, batch: Batch) -> Measures:
        training, grid, architecture = self.recipe.training, self.grid, self.model.architecture
        if grid.sequence == 1:
            sides = {"encoder": batch.source, "decoder": batch.inputs}
            return {
                ("tokens", name): np.array([len(ids)], float)
                for name, ids in sides.items()
                if ids is not None
            }
        config, found = training.sequence_parallel, Measures()
        ulysses = ulysses_size(architecture, config, grid.sequence, grid.tensor, training.node_size)
        partitions = partition_batch(batch, architecture, config, grid.sequence, limited=self.are_real)
        for name, partition in partitions.items():
            stack = architecture.stacks.get(name, architecture.decoder)
            shape = stack.heads // grid.tensor, stack.key_heads // grid.tensor, stack.head_width
            found["tokens", name] = np.array(list(map(len, partition.queries)), float)
            found["forward", name], found["backward", name] = attention_traffic(
                config, partition, ulysses, shape, training.torch_compute_dtype.itemsize
            )
        return found

    def _zeros(self) -> Bytes:
        return np.zeros((self.grid.data, self.grid.sequence))
