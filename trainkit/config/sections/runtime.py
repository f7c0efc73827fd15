"""The hardware, precision and profiling keys of `training:`."""

import math
from collections.abc import Iterator
from importlib import import_module
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator
from pydantic_core import PydanticCustomError

from trainkit.config.launcher import rank_env
from trainkit.config.sections.distributed import (
    ElasticConfig,
    ParallelDims,
    ParallelismConfig,
    RendezvousConfig,
    ShardingConfig,
)
from trainkit.options import Count, Diagnostic, Positive, Section, option, parse_size, under

if TYPE_CHECKING:
    import torch


_TORCH_NAMES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "int8": "int8"}
_SHORT_NAMES = {long: short for short, long in _TORCH_NAMES.items()}


class ProfileConfig(Section):
    """Profiling. None of it changes the updates."""

    profile: bool = option(False, "At the end, show where the time went, and write `profile.json`.")
    profile_layers: bool = option(False, "As `profile`, with each block's forward and backward time.")
    profile_trace_steps: Count = option(0, "Save a Chrome trace of this many steps, after the first.")
    profile_interval: Count = option(0, "Steps between rows of each rank's phase times. 0 writes none.")

    @property
    def sums_profile_up(self) -> bool:
        return self.profile or self.profile_layers

    @property
    def is_timed(self) -> bool:
        return self.sums_profile_up or bool(self.profile_trace_steps or self.profile_interval)


def _short_name(value: Any) -> Any:
    """Accept other spellings, such as `torch.float16`."""
    return _SHORT_NAMES.get(str(value).removeprefix("torch."), value)


DtypeName = Annotated[Literal["auto", "fp32", "fp16", "int8", "bf16"], BeforeValidator(_short_name)]


def _size(text: str) -> str:
    if not parse_size(text):
        raise PydanticCustomError("size", "must be a size with its unit, such as 16GiB or 500MB")
    return text


class HardwareConfig(RendezvousConfig, ShardingConfig, ParallelismConfig, ProfileConfig):
    """Where a run is computed. Only `gradient_compression` changes its updates."""

    world_size: Positive = option(
        1, "The number of processes over all nodes. Unset: the launcher's, if there is one."
    )
    gpu_ranks: list[Count] = option([], "This node's ranks; entry i uses device i. Empty means all.")
    parallel_mode: Literal["data_parallel", "tensor_parallel"] = option(
        "data_parallel", "`tensor_parallel` sets `tensor_parallel_size` to all ranks."
    )
    elastic: ElasticConfig | None = option(None, "Survive failed ranks and nodes, and admit new nodes.")
    gpu_verbose_level: Count = option(0, "From 1 up, each report shows every rank's timings and memory.")
    self_attn_backend: Literal["flash", "pytorch"] = option(
        "flash", "`flash` uses a fused variable-length kernel where there is one; `pytorch` never does."
    )
    torch_compile: bool = option(False, "Use `torch.compile` on each block's ops between its matmuls.")
    memory_limit: Annotated[str, AfterValidator(_size)] | None = option(
        None, "The memory of each rank, as in `16GiB`. Unset: what its device or container has free."
    )
    deterministic: bool = option(True, "False allows GPU kernels that are not bitwise reproducible.")

    @property
    def memory_limit_bytes(self) -> int | None:
        return parse_size(self.memory_limit) if self.memory_limit else None

    @property
    def node_size(self) -> int:
        """The ranks that `trainkit train` starts on this node."""
        if self.elastic:
            return self.world_size // self.elastic.max_nodes
        return len(self.gpu_ranks) or self.world_size

    def parallel_dims(self, ranks: int) -> ParallelDims:
        """The parallel dims for that many ranks. If they do not divide `ranks`, the product differs."""
        pipeline, sequence = self.pipeline_parallel_size, self.sequence_parallel_size
        tensor = ranks if self.parallel_mode == "tensor_parallel" else self.tensor_parallel_size
        return ParallelDims(pipeline, max(1, ranks // (pipeline * sequence * tensor)), sequence, tensor)

    def expert_shards(self, holders: int) -> int:
        """An expert's ZeRO shards: those of a shard group's ranks that hold it, where the sizes divide."""
        shards = self.shards(holders)
        return shards // math.gcd(shards, self.expert_parallel_size)

    @property
    def syncs_each_pass(self) -> bool:
        return self.sequence_parallel_size > 1 and self.sequence_parallel.sync_gradients

    @property
    def sharding(self) -> ShardingConfig:
        """The ZeRO settings in effect: stage 1 becomes stage 2 if gradients sync every micro-batch."""
        return (
            self.model_copy(update={"zero_stage": 2})
            if self.zero_stage == 1 and self.syncs_each_pass
            else self
        )

    def conflicts(self) -> Iterator[Diagnostic]:
        yield from super().conflicts()
        yield from self._rank_conflicts()
        yield from self._mode_conflicts()
        if self.device == "mps" and self.world_size > 1:
            yield Diagnostic("device", "`mps` is one device, and serves one rank; use `cpu` for several")
        if self.elastic and self.world_size % self.elastic.max_nodes:
            message = (
                f"must be a multiple of elastic.max_nodes ({self.elastic.max_nodes}): it counts the full job"
            )
            yield Diagnostic("world_size", message, ("elastic",))
        elif self.zero_stage and self.shard_size and self.given("world_size"):
            yield from self._shard_conflicts(self.shard_size)

    def _shard_conflicts(self, size: int) -> Iterator[Diagnostic]:
        dims = self.parallel_dims(self.world_size)
        available, what = (
            (self.node_size, "a node's ranks") if self.elastic else (self.world_size, "world_size")
        )
        if (model_ranks := dims.pipeline * dims.tensor) > 1:
            available = available // model_ranks if available % model_ranks == 0 else dims.holders
            what = "the ranks that hold the same weights"
        if size < dims.holders and available % size:
            yield Diagnostic("shard_size", f"must divide {what} ({available})", ("world_size", "elastic"))

    def _mode_conflicts(self) -> Iterator[Diagnostic]:
        if self.parallel_mode != "tensor_parallel":
            return
        other_size = self.given("world_size") and self.tensor_parallel_size not in (1, self.world_size)
        changes_size = self.elastic and self.elastic.min_nodes < self.elastic.max_nodes
        if other_size or changes_size or self.pipeline_parallel_size * self.sequence_parallel_size > 1:
            message = "`tensor_parallel` takes all ranks, always; leave it out, and set tensor_parallel_size"
            yield Diagnostic("parallel_mode", message, ("world_size",))

    def _rank_conflicts(self) -> Iterator[Diagnostic]:
        ranks, size = self.gpu_ranks, self.world_size
        if len(ranks) > size:
            yield Diagnostic(
                "gpu_ranks", f"lists {len(ranks)} ranks, but world_size is {size}", ("world_size",)
            )
        elif len(ranks) == size and 0 not in ranks:
            message = "must hold rank 0 when it lists every rank; CUDA_VISIBLE_DEVICES picks another GPU"
            yield Diagnostic("gpu_ranks", message, ("world_size",))
        elif len(set(ranks)) < len(ranks) or max(ranks, default=0) >= size:
            yield Diagnostic("gpu_ranks", f"must list distinct ranks from 0 to {size - 1}", ("world_size",))
        elif ranks and self.elastic:
            yield Diagnostic(
                "gpu_ranks",
                "cannot be combined with elastic, which renumbers the ranks as nodes join and leave",
            )

    def warnings(self) -> Iterator[Diagnostic]:
        yield from super().warnings()
        if self.device in ("cpu", "webgpu"):
            where = "the CPU" if self.device == "cpu" else "WebGPU"
            yield from self.unused(f"on {where}, whose kernels are always deterministic", "deterministic")
        if self.elastic:
            yield from self.unused("with elastic; its endpoint decides", "master_ip", "master_port")
        elif self.world_size == 1 and not rank_env():
            keys = ("parallel_mode", "gpu_backend", "master_ip", "master_port", "timeout")
            yield from self.unused("with one process", *keys, *ShardingConfig.model_fields)
        if self.world_size > 1 and self.parallel_dims(self.world_size).holders == 1:
            yield from self.unused("where no two ranks hold the same weights", *ShardingConfig.model_fields)
        if self.sequence_parallel_size > 1 and self.zero_stage > 1:
            reason = "from zero_stage 2 up, where gradients are scattered after each micro-batch"
            yield from under("sequence_parallel", self.sequence_parallel.unused(reason, "sync_gradients"))


class RuntimeConfig(HardwareConfig):
    """The device and the precision."""

    compute_dtype: DtypeName = option(
        "fp32", "The dtype of matrix multiplications. `auto` is bf16 on a GPU that has it, else fp32."
    )
    use_amp: bool = option(True, "Mixed precision: with a 16-bit `compute_dtype`, keep fp32 weights.")
    allow_tf32: bool = option(False, "Use TF32 for fp32 matmuls, on a GPU that supports it.")

    @property
    def torch_compute_dtype(self) -> "torch.dtype":
        return _torch_dtype(self.compute_dtype)

    @property
    def storage_dtype(self) -> "torch.dtype":
        """The dtype in which the weights are stored."""
        return _torch_dtype("fp32" if self.use_amp else self.compute_dtype)

    def conflicts(self) -> Iterator[Diagnostic]:
        yield from super().conflicts()
        if self.compute_dtype == "int8":
            yield Diagnostic(
                "compute_dtype", "a model cannot be trained in int8; use auto, fp32, bf16 or fp16"
            )

    def warnings(self) -> Iterator[Diagnostic]:
        yield from super().warnings()
        if self.compute_dtype == "fp32":
            yield from self.unused("with compute_dtype: fp32", "use_amp")
        elif self.compute_dtype != "auto":
            yield from self.unused(f"with compute_dtype: {self.compute_dtype}", "allow_tf32")


def _torch_dtype(name: str) -> "torch.dtype":
    # Imported by name, and only here: reading a recipe must never wait for torch.
    return getattr(import_module("torch"), _TORCH_NAMES[name])
