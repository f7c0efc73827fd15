"""Finds the WebGPU adapter to run on, and how much memory it has. Nothing here changes torch."""

import ctypes
import logging
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import Any

import psutil

from trainkit.errors import UserError
from trainkit.resources import memory_bytes

ADAPTER_VARIABLE = "TRAINKIT_WEBGPU_ADAPTER"
_KINDS = {"DiscreteGPU": "discrete", "IntegratedGPU": "integrated", "CPU": "software"}
_BEST_FIRST = ("discrete", "integrated", "other", "software")
# A desktop and other programs hold some of a card's memory, and nothing tells how much.
_USABLE_SHARE = 0.8
_SMALL_CARD_BYTES = 2**32


@dataclass(frozen=True)
class Adapter:
    """`handle` is wgpu's. `kind` is discrete, integrated, software or other."""

    handle: Any
    name: str
    kind: str
    backend: str

    def __str__(self) -> str:
        return f"{self.name}, {self.kind}, through {self.backend}"

    def memory(self) -> tuple[int, int]:
        """The bytes that are free for a process that has none yet, and those on an idle machine."""
        if self.kind == "discrete":
            heap = vulkan_heap_bytes(self.handle.info["vendor_id"], self.handle.info["device_id"])
            total = int((heap or _SMALL_CARD_BYTES) * _USABLE_SHARE)
            return total, total
        # The others share the host's memory, of which drivers lend about half.
        host, (limit, free) = psutil.virtual_memory(), memory_bytes()
        total = int(min(host.total, limit)) // 2
        return min(total, int(min(host.available, free) * _USABLE_SHARE)), total


@cache
def adapters() -> list[Adapter]:
    """All of this machine's, best first."""
    # Mesa's layer only reorders them, and complains where there is no display.
    os.environ.setdefault("NODEVICE_SELECT", "1")
    import wgpu
    from wgpu.backends.wgpu_native.extras import set_instance_extras

    logging.getLogger("wgpu").setLevel(logging.ERROR)
    with suppress(RuntimeError):  # The program has started wgpu itself.
        set_instance_extras(backends=["Primary"])  # OpenGL's drivers lack too much.
    found = [
        Adapter(each, info["device"], _KINDS.get(info["adapter_type"], "other"), info["backend_type"])
        for each in wgpu.gpu.enumerate_adapters_sync()
        if (info := each.info)["backend_type"] != "OpenGL"
    ]
    return sorted(found, key=lambda each: _BEST_FIRST.index(each.kind))


def chosen_adapter() -> Adapter:
    if not find_spec("wgpu"):
        raise UserError("the webgpu device needs trainkit's `webgpu` extra (`pip install wgpu`)")
    wanted = os.environ.get(ADAPTER_VARIABLE, "").strip()
    if wanted.lower() == "none":
        raise UserError(f"the webgpu device is turned off by {ADAPTER_VARIABLE}={wanted}")
    if not adapters():
        raise UserError(
            "WebGPU finds no adapter: install your GPU's Vulkan driver (for AMD and Intel on Debian or"
            " Ubuntu, mesa-vulkan-drivers and libvulkan1)"
        )
    for adapter in adapters():
        if wanted.lower() in adapter.name.lower():
            return adapter
    names = "; ".join(each.name for each in adapters())
    raise UserError(f"{ADAPTER_VARIABLE} is `{wanted}`, which is part of no adapter's name here: {names}")


def has_gpu() -> bool:
    """Whether the adapter that would be chosen is known to be hardware."""
    try:
        return chosen_adapter().kind in ("discrete", "integrated")
    except UserError:
        if os.environ.get(ADAPTER_VARIABLE, "").strip().lower() not in ("", "none"):
            raise  # The user has asked for an adapter, and would not expect the CPU.
        return False


class _Heap(ctypes.Structure):
    _fields_ = (("size", ctypes.c_uint64), ("flags", ctypes.c_uint32))


class _MemoryProperties(ctypes.Structure):
    _fields_ = (("types", ctypes.c_uint32 * 65), ("heap_count", ctypes.c_uint32), ("heaps", _Heap * 16))


@cache
def vulkan_heap_bytes(vendor_id: int, device_id: int) -> int | None:
    """That GPU's largest device-local heap, if Vulkan knows it. WebGPU itself does not tell."""
    try:
        vulkan = ctypes.CDLL("libvulkan.so.1")
    except OSError:
        return None
    # VkInstanceCreateInfo is its type, 1, and then only zeros.
    instance, request = ctypes.c_void_p(), (ctypes.c_uint32 * 16)(1)
    if vulkan.vkCreateInstance(request, None, ctypes.byref(instance)):
        return None
    count, devices, sizes = ctypes.c_uint32(64), (ctypes.c_void_p * 64)(), list[int]()
    failed = vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), devices) < 0
    for device in map(ctypes.c_void_p, devices[: 0 if failed else count.value]):
        # VkPhysicalDeviceProperties has 824 bytes, and the two ids follow two versions.
        properties, memory = (ctypes.c_uint32 * 256)(), _MemoryProperties()
        vulkan.vkGetPhysicalDeviceProperties(device, properties)
        vulkan.vkGetPhysicalDeviceMemoryProperties(device, ctypes.byref(memory))
        if properties[2:4] == [vendor_id, device_id]:
            sizes += [each.size for each in memory.heaps[: memory.heap_count] if each.flags & 1]
    vulkan.vkDestroyInstance(instance, None)
    return max(sizes, default=None)
