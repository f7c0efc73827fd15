"""The device that a model runs on, why a GPU may be unusable, and the precision that it computes in."""

import ctypes
import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import torch
from numpy.typing import NDArray
from torch import nn

from trainkit.config.launcher import rank_env
from trainkit.config.sections.training import TrainingConfig
from trainkit.errors import UserError
from trainkit.kernels.webgpu.adapter import chosen_adapter, has_gpu
from trainkit.resources import adapt_spinning, limit_threads

logger = logging.getLogger(__name__)

_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_KERNEL_MODULE = Path("/proc/driver/nvidia/version")
# Results of `cuInit`: a stub library, and no visible device.
_NO_GPU = (34, 100)
# A driver runs every build for its own major version of CUDA, and for earlier ones.
_FIRST_DRIVERS = {12: 525, 13: 580}
_BUILDS = "https://pytorch.org/get-started/locally"
SEVERAL_RANKS = "a job of several ranks"


@cache
def why_gpu_is_unusable() -> str | None:
    """For when torch finds no CUDA device: the cause and its fix, or None if there is no GPU to see.

    It asks the driver, which knows what CUDA_VISIBLE_DEVICES or a container hides.
    """
    try:
        library = ctypes.CDLL(_LIBRARY)
    except OSError:
        return None
    version, count = ctypes.c_int(), ctypes.c_int()
    status = library.cuInit(0) or library.cuDeviceGetCount(ctypes.pointer(count))
    if status in _NO_GPU or not (status or count.value):
        return None
    library.cuDriverGetVersion(ctypes.pointer(version))
    major, minor = version.value // 1000, version.value % 1000 // 10
    driver, build = f"{_driver_name()} (CUDA {major}.{minor})", torch.version.cuda
    if build is None:
        fix = f"install a build for CUDA {major} from {_BUILDS}"
        return f"torch {torch.__version__} is built without CUDA, though a GPU is here with {driver}; {fix}"
    if major < (needed := int(build.partition(".")[0])):
        newer = f"{_FIRST_DRIVERS[needed]} or newer" if needed in _FIRST_DRIVERS else f"one for CUDA {needed}"
        return (
            f"{driver} is too old for torch {torch.__version__}, which is built for CUDA {build};"
            f" update the driver to {newer}, or install a build for CUDA {major} from {_BUILDS}"
        )
    fault = f"fails to start, with CUDA error {status}" if status else "shows a GPU that torch cannot open"
    return f"{driver} {fault}; check that `nvidia-smi` works, and reboot if the driver was just updated"


def _driver_name() -> str:
    with suppress(OSError):
        if found := re.search(r"\b\d{3,}(\.\d+)+", _KERNEL_MODULE.read_text()):
            return f"NVIDIA driver {found[0]}"
    return "NVIDIA's driver"


def pick_device(
    name: str,
    gpu_ranks: Sequence[int] = (),
    *,
    index: int = 0,
    hint: str = "--device cpu",
    beyond_webgpu: str | None = None,
) -> torch.device:
    """`auto` takes torch's accelerator, or else a GPU through WebGPU. Asking for a missing one is an error.

    `beyond_webgpu` names the part of the work, if any, that WebGPU cannot do.
    """
    limit_threads()
    adapt_spinning()
    if name == "cpu":
        return torch.device("cpu")
    if name == "webgpu":
        if beyond_webgpu:
            raise UserError(f"the webgpu device cannot run {beyond_webgpu}; {hint} runs on the CPU")
        return _open_webgpu(hint)
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is not None and accelerator.type == "webgpu":
        if name != "auto":
            raise UserError(
                f"this process has used WebGPU, and torch takes one accelerator; use {name} in another"
            )
        accelerator = None
    if accelerator is None or name not in ("auto", accelerator.type):
        obstacle = why_gpu_is_unusable() if name in ("auto", "cuda") else None
        if name == "auto" and not beyond_webgpu and has_gpu():
            if obstacle:
                _warn_once(f"Running on WebGPU, which is slower than CUDA, because {obstacle}")
            return _open_webgpu(hint)
        if name == "auto" and not gpu_ranks:
            if obstacle:
                _warn_once(f"Running on the CPU, because {obstacle}")
            return torch.device("cpu")
        wanted = "a GPU" if name == "auto" else f"a {name} device"
        raise UserError(
            f"{wanted} was asked for, but {obstacle or 'this machine has none'}; {hint} runs on the CPU"
        )
    if accelerator.type == "cuda":
        # cuBLAS picks its kernels by this size, which torch reads once: at the process's first product.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    # A scheduler may show each rank only its devices. Ranks that would share one find out as they join.
    return torch.device(accelerator.type, index % torch.accelerator.device_count())


def _open_webgpu(hint: str) -> torch.device:
    try:
        adapter = chosen_adapter()
    except UserError as error:
        raise UserError(f"{error}; {hint} runs on the CPU") from None
    from trainkit.kernels.webgpu.backend import open_device

    if adapter.kind == "software":
        _warn_once(f"The WebGPU adapter, {adapter.name}, is software, and far slower than {hint}")
    return open_device()


@cache
def _warn_once(message: str) -> None:
    logger.warning("%s", message)


def adapter_of(device: torch.device) -> str | None:
    """Which GPU a WebGPU device is, and through which driver."""
    return str(chosen_adapter()) if device.type == "webgpu" else None


def synchronize(device: torch.device) -> None:
    """Waits for an accelerator's queued work."""
    (torch.get_device_module(device) if device.type == "webgpu" else torch.accelerator).synchronize(device)


def device_bytes(device: torch.device) -> tuple[int, int]:
    """An accelerator's memory: what tensors may still take, and all of it."""
    if device.type == "webgpu":
        return torch.get_device_module(device).memory_info()
    if device.type == "mps":
        total = torch.mps.recommended_max_memory()
        return min(total - torch.mps.driver_allocated_memory(), psutil.virtual_memory().available), total
    free, total = torch.accelerator.get_memory_info(device)
    cached = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
    return free + cached, total


def peak_device_bytes(device: torch.device) -> int:
    """The most that tensors have held on an accelerator."""
    module = torch.get_device_module(device) if device.type == "webgpu" else torch.accelerator
    return module.max_memory_allocated(device)


def check_device_count(device: torch.device, count: int) -> None:
    if device.type != "cpu" and count > (found := torch.accelerator.device_count()):
        hint = "list this node's ranks in training.gpu_ranks, or set training.device=cpu"
        raise UserError(
            f"{count} ranks would start here, but there are {found} {device.type} device(s); {hint}"
        )


def to_device(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """Copies through pinned memory if possible: a plain copy would wait for all work queued on the device."""
    values = torch.from_numpy(array)
    if device.type in ("cuda", "xpu"):
        return values.pin_memory().to(device, non_blocking=True)
    return values.to(device)


@contextmanager
def deterministic_kernels(device: torch.device, deterministic: bool = True) -> Iterator[None]:
    """If `deterministic`, an accelerator's kernels sum in a fixed order here. The CPU's always do."""
    if device.type == "cpu" or not deterministic:
        yield
        return
    settings: Any = torch.utils.deterministic
    was_on, filled = torch.are_deterministic_algorithms_enabled(), settings.fill_uninitialized_memory
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    # Not `warn_only`: with it, fused attention keeps its unordered backward pass.
    torch.use_deterministic_algorithms(True)
    # torch would fill every new tensor with NaN, at the cost of a kernel each.
    settings.fill_uninitialized_memory = False
    try:
        yield
    finally:
        settings.fill_uninitialized_memory = filled
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)


def has_bf16_units(device: torch.device) -> bool:
    """Whether bf16 products are faster than fp32 ones there. Elsewhere they are emulated, and far slower."""
    if device.type == "cpu":
        return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return has_fp16_units(device)


def has_fp16_units(device: torch.device) -> bool:
    """Our shaders compute in fp32, and only round what they store."""
    return device.type not in ("cpu", "webgpu")


def has_tf32_units(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_tf32_supported()


@contextmanager
def using_tf32(is_allowed: bool, device: torch.device) -> Iterator[None]:
    if not (is_allowed and has_tf32_units(device)):
        yield
        return
    products = torch.backends.cuda.matmul
    before, products.fp32_precision = products.fp32_precision, "tf32"
    try:
        yield
    finally:
        products.fp32_precision = before


def autocast_to(dtype: torch.dtype, model: nn.Module) -> AbstractContextManager[object]:
    """Autocast, if the model's weights are wider than `dtype`."""
    weight = next(each for each in model.parameters() if each.requires_grad)
    if weight.dtype == dtype:
        return nullcontext()
    # Each weight is cast once anyway, and the cache would keep the casts of checkpointed blocks.
    return torch.autocast(weight.device.type, dtype, cache_enabled=False)


def compute_dtype(tensor: torch.Tensor) -> torch.dtype:
    """The dtype of matrix products with `tensor`: that of autocast, where it applies."""
    kind = tensor.device.type
    is_cast = torch.is_autocast_enabled(kind) and tensor.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if is_cast else tensor.dtype


def teacher_dtype(training: TrainingConfig, device: torch.device) -> torch.dtype:
    """bf16 if an accelerator trains so. Else fp32, as fp16 may overflow."""
    return torch.bfloat16 if training.compute_dtype == "bf16" and device.type != "cpu" else torch.float32


def at_least_fp32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def parameter_owners(module: nn.Module) -> dict[nn.Parameter, list[tuple[nn.Module, str]]]:
    """The modules that hold each parameter, with its attribute in each. A tied parameter has several."""
    owners: dict[nn.Parameter, list[tuple[nn.Module, str]]] = {}
    for owner in module.modules():
        for attribute, parameter in owner.named_parameters(recurse=False):
            owners.setdefault(parameter, []).append((owner, attribute))
    return owners


def allocate(module: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Gives uninitialized memory to each meta parameter. Ties stay, and a frozen one keeps its dtype."""
    for old, owners in parameter_owners(module).items():
        if old.is_meta:
            values = torch.empty(old.shape, device=device, dtype=dtype if old.requires_grad else old.dtype)
            new = nn.Parameter(values, old.requires_grad)
            for owner, attribute in owners:
                setattr(owner, attribute, new)


def training_device(config: TrainingConfig, local_rank: int = 0) -> torch.device:
    place = rank_env()
    is_job = config.world_size > 1 or config.elastic or (place and place.size > 1)
    # These need sparse tensors, or bitsandbytes' kernels.
    lacks_optimizer = config.optim == "sparseadam" or config.optim.endswith("bit")
    beyond = SEVERAL_RANKS if is_job else f"training.optim: {config.optim}" if lacks_optimizer else None
    hint = "training.device=cpu"
    return pick_device(config.device, config.gpu_ranks, index=local_rank, hint=hint, beyond_webgpu=beyond)
