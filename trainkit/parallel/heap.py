"""Tells the C library when to hand freed tensors back to the system."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
LARGEST_IN_HEAP_BYTES = 2**25


def return_large_blocks(least_bytes: int = 2**20) -> None:
    """Sharding and activation checkpointing free tensors all the time, and save memory only if those go.

    glibc would serve those of up to 32 MiB from its heap, where it cannot reuse an aligned hole for a
    tensor of the same size, so the heap grows by each one. A fixed threshold maps them on their own.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, least_bytes)


def return_free_pages() -> None:
    """For work that goes block by block, where small tensors that live on pin the holes between them.

    Unlike a fixed threshold, this costs no speed, and changes nothing for the rest of the process.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def keep_freed_blocks() -> None:
    """For steps that each need the same memory again.

    glibc would hand the top of its heap back after each step, and the next would fault every page in anew.
    """
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        library = ctypes.CDLL(None)
        library.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        # Fixing one threshold fixes both, so this one is set to where it would have grown.
        library.mallopt(_M_MMAP_THRESHOLD, LARGEST_IN_HEAP_BYTES)
