"""Tells why torch cannot use an NVIDIA GPU that the machine has."""

import ctypes
import re
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_KERNEL_MODULE = Path("/proc/driver/nvidia/version")
# Results of `cuInit`: a stub library, and no visible device.
_NO_GPU = (34, 100)
# A driver runs every build for its own major version of CUDA, and for earlier ones.
_FIRST_DRIVERS = {12: 525, 13: 580}
_BUILDS = "https://pytorch.org/get-started/locally"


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
