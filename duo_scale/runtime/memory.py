"""Tuning how the host's memory is managed, by the C allocator and by Python's garbage collector."""

import contextlib
import ctypes
import gc
import platform
import sys
from collections.abc import Iterator

# From glibc's malloc.h.
_TRIM_THRESHOLD = -1
_MMAP_MAX = -4
_USUAL = {_TRIM_THRESHOLD: 2**26, _MMAP_MAX: 65536}
_KEEPING = {_TRIM_THRESHOLD: -1, _MMAP_MAX: 0}


@contextlib.contextmanager
def keeping_freed_memory(device_type: str) -> Iterator[None]:
    """Stops glibc from returning large tensors to the kernel, which would fault their pages in again."""
    if device_type != "cpu" or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for option in _KEEPING.items():
        libc.mallopt(*option)
    try:
        yield
    finally:
        for option in _USUAL.items():
            libc.mallopt(*option)
        libc.malloc_trim(0)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Pauses the garbage collector for a block of imports.

    Modules stay for good, so if the block imports any, all objects that exist at its end are left out of
    later collections.
    """
    was_enabled = gc.isenabled()
    modules = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules:
            gc.freeze()
        if was_enabled:
            gc.enable()
