"""Makes `webgpu` a torch device. That cannot be undone, and torch then takes it for its one accelerator."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib import import_module

import torch
from torch import Tensor
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from trainkit.kernels.webgpu.gpu import gpu

_KERNELS = (
    "storage",
    *(f"operators.{each}" for each in ("pointwise", "reductions", "indexing", "sorting", "matmul", "norms")),
    *(f"operators.{each}" for each in ("attention", "rope", "packed", "dropout", "adam")),
)


class DeviceModule:
    """`torch.webgpu`. Its generator is a seed, and the count of the values drawn from it."""

    # Without it, activation checkpointing would not restore the generator, and would draw other masks.
    _initialized = True

    def __init__(self) -> None:
        self.seed = self.drawn = 0

    def is_available(self) -> bool:
        return True

    is_initialized = is_available

    def _is_in_bad_fork(self) -> bool:
        return False

    def device_count(self) -> int:
        return 1

    def current_device(self) -> int:
        return 0

    def device(self, _index: object) -> AbstractContextManager[None]:
        return nullcontext()

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]

    def manual_seed(self, seed: int) -> None:
        self.seed, self.drawn = seed % 2**63, 0

    manual_seed_all = manual_seed

    def get_rng_state(self, _device: object = None) -> Tensor:
        return torch.tensor([self.seed, self.drawn], device="cpu").view(torch.uint8)

    def set_rng_state(self, state: Tensor, _device: object = None) -> None:
        self.seed, self.drawn = state.view(torch.int64).tolist()

    def synchronize(self, _device: object = None) -> None:
        gpu().queue.synchronize()

    def memory_info(self) -> tuple[int, int]:
        """The bytes that tensors may still take, and all that they could on an idle machine."""
        return gpu().pool.capacity - gpu().pool.allocated, gpu().total_bytes

    def max_memory_allocated(self, _device: object = None) -> int:
        return gpu().pool.peak


@cache
def _register() -> None:
    gpu()  # A failure to open it should leave torch as it was.
    _setup_privateuseone_for_python_backend("webgpu", DeviceModule())
    for name in _KERNELS:
        import_module(f"trainkit.kernels.webgpu.{name}")


def open_device() -> torch.device:
    _register()
    # Autograd starts its threads at a process's first backward pass, which may have come before this device.
    torch.autograd.set_multithreading_enabled(False)
    return torch.device("webgpu", 0)
