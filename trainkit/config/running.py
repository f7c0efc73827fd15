"""The hardware and precision keys of the `training:` section."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BeforeValidator

from trainkit.config.distributed import ElasticConfig, MeetingConfig, ShardingConfig
from trainkit.config.launcher import given_place
from trainkit.config.section import Count, Finding, Positive, not_built, option

if TYPE_CHECKING:
    import torch

_TORCH_NAMES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "int8": "int8"}
_SHORT_NAMES = {long: short for short, long in _TORCH_NAMES.items()}


def _short_name(value: Any) -> Any:
    return _SHORT_NAMES.get(str(value).removeprefix("torch."), value)


DtypeName = Annotated[Literal["fp32", "fp16", "int8", "bf16"], BeforeValidator(_short_name)]


class HardwareConfig(MeetingConfig, ShardingConfig):
    """Where a run is computed. None of these keys changes its updates, but for `gradient_compression`."""

    world_size: Positive = option(
        1, "The number of processes over all nodes. Unset, a launcher's number holds."
    )
    gpu_ranks: list[Count] = option([], "This node's ranks; entry i uses device i. Empty means all.")
    parallel_mode: Literal["data_parallel", "tensor_parallel"] = option(
        "data_parallel", "How the work is divided among several ranks. Built so far: data_parallel."
    )
    elastic: ElasticConfig | None = option(None, "Outlive dead ranks and nodes, and take in new nodes.")
    gpu_verbose_level: Count = option(0, "From 1 up, each report shows every rank's timings and memory.")
    self_attn_backend: Literal["flash", "pytorch"] = option(
        "flash", "`flash` takes a fused variable-length kernel where there is one; `pytorch` never does."
    )
    torch_compile: bool = not_built(False, "Compile each block.")

    @property
    def node_size(self) -> int:
        """The ranks that `trainkit train` starts on this node."""
        if self.elastic:
            return self.world_size // self.elastic.max_nodes
        return len(self.gpu_ranks) or self.world_size

    def conflicts(self) -> Iterator[Finding]:
        yield from super().conflicts()
        yield from self._rank_conflicts()
        if self.parallel_mode == "tensor_parallel" and self.world_size > 1:
            yield Finding("parallel_mode", "`tensor_parallel` is not built yet; zero_stage: 3 shards a model")
        if self.device == "mps" and self.world_size > 1:
            yield Finding("device", "`mps` is one device, and serves one rank; use `cpu` for several")
        if self.elastic and self.world_size % self.elastic.max_nodes:
            message = (
                f"must be a multiple of elastic.max_nodes ({self.elastic.max_nodes}): it counts the full job"
            )
            yield Finding("world_size", message, ("elastic",))
        elif self.zero_stage and self.shard_size and self.given("world_size"):
            whole, what = (
                (self.node_size, "a node's ranks") if self.elastic else (self.world_size, "world_size")
            )
            if self.shard_size < self.world_size and whole % self.shard_size:
                yield Finding("shard_size", f"must divide {what} ({whole})", ("world_size", "elastic"))

    def _rank_conflicts(self) -> Iterator[Finding]:
        ranks, size = self.gpu_ranks, self.world_size
        if len(ranks) > size:
            yield Finding("gpu_ranks", f"lists {len(ranks)} ranks, but world_size is {size}", ("world_size",))
        elif len(ranks) == size and 0 not in ranks:
            message = "must hold rank 0 when it lists every rank; CUDA_VISIBLE_DEVICES picks another GPU"
            yield Finding("gpu_ranks", message, ("world_size",))
        elif len(set(ranks)) < len(ranks) or max(ranks, default=0) >= size:
            yield Finding("gpu_ranks", f"must list distinct ranks from 0 to {size - 1}", ("world_size",))
        elif ranks and self.elastic:
            yield Finding("gpu_ranks", "excludes elastic, which numbers the ranks anew as nodes come and go")

    def notices(self) -> Iterator[Finding]:
        yield from super().notices()
        if self.elastic:
            yield from self.idle("with elastic; its endpoint decides", "master_ip", "master_port")
        elif self.world_size == 1 and not given_place():
            yield from self.idle(
                "with one process", "parallel_mode", "gpu_backend", "master_ip", "master_port"
            )
            yield from self.idle("with one process", "timeout", *ShardingConfig.model_fields)


class RunningConfig(HardwareConfig):
    """The device and the precision."""

    compute_dtype: DtypeName = option("fp32", "The type in which matrix products are computed.")
    use_amp: bool = option(True, "With a 16-bit `compute_dtype`, keep the weights in fp32.")

    @property
    def torch_compute_dtype(self) -> "torch.dtype":
        return _torch_dtype(self.compute_dtype)

    @property
    def storage_dtype(self) -> "torch.dtype":
        """The type in which the weights are kept."""
        return _torch_dtype("fp32" if self.use_amp else self.compute_dtype)

    def conflicts(self) -> Iterator[Finding]:
        yield from super().conflicts()
        if self.compute_dtype == "int8":
            yield Finding("compute_dtype", "a model cannot be trained in int8; use fp32, bf16 or fp16")

    def notices(self) -> Iterator[Finding]:
        yield from super().notices()
        if self.compute_dtype == "fp32":
            yield from self.idle("with compute_dtype: fp32", "use_amp")


def _torch_dtype(name: str) -> "torch.dtype":
    # Imported by name, and only here: reading a recipe must never wait for torch.
    from importlib import import_module

    return getattr(import_module("torch"), _TORCH_NAMES[name])
