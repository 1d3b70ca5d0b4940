"""Reusing a CPU's memory from one step to the next, as CUDA's allocator does a GPU's."""

import contextlib
import ctypes
import platform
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
