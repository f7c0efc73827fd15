"""The hardware and precision keys of the `training:` section."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BeforeValidator

from trainkit.config.section import Count, Finding, Positive, Section, not_built, option, partly_built

if TYPE_CHECKING:
    import torch

_TORCH_NAMES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "int8": "int8"}
_SHORT_NAMES = {long: short for short, long in _TORCH_NAMES.items()}


def _short_name(value: Any) -> Any:
    return _SHORT_NAMES.get(str(value).removeprefix("torch."), value)


DeviceName = Literal["auto", "cpu", "cuda", "xpu", "mps"]
DtypeName = Annotated[Literal["fp32", "fp16", "int8", "bf16"], BeforeValidator(_short_name)]


class HardwareConfig(Section):
    """Where a run is computed. None of these keys changes its updates."""

    device: DeviceName = option("auto", "The kind of device. `auto` takes an accelerator if there is one.")
    gpu_ranks: list[Count] = option([], "This node's ranks; entry i uses device i. Empty means all.")
    world_size: Positive = partly_built(1, "The number of processes over all nodes.", works=(1,))
    parallel_mode: Literal["data_parallel", "tensor_parallel"] = option(
        "data_parallel", "How the work is divided among several ranks."
    )
    gpu_backend: str = option("nccl", "The backend through which several ranks talk.")
    gpu_verbose_level: Count = not_built(0, "From 1 up, each rank reports its own timings and memory.")
    master_ip: str = option("localhost", "The address at which several ranks meet.")
    master_port: Count = option(10000, "The port at which several ranks meet.")
    timeout: Positive = option(60, "Seconds after which a silent rank counts as dead.")
    self_attn_backend: Literal["flash", "pytorch"] = option(
        "flash", "`flash` takes a fused variable-length kernel where there is one; `pytorch` never does."
    )
    torch_compile: bool = not_built(False, "Compile each block.")

    def conflicts(self) -> Iterator[Finding]:
        yield from super().conflicts()
        if len(self.gpu_ranks) > self.world_size:
            message = f"lists {len(self.gpu_ranks)} ranks, but world_size is {self.world_size}"
            yield Finding("gpu_ranks", message, ("world_size",))
        elif len(self.gpu_ranks) == self.world_size and 0 not in self.gpu_ranks:
            message = "must hold rank 0 when it lists every rank; CUDA_VISIBLE_DEVICES picks another GPU"
            yield Finding("gpu_ranks", message, ("world_size",))

    def notices(self) -> Iterator[Finding]:
        yield from super().notices()
        yield from self.idle(
            "with one process", "parallel_mode", "gpu_backend", "master_ip", "master_port", "timeout"
        )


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
