"""Keeps a large network's tensors in temporary files while ordinary code works on them.

The code runs for real, on real tensors, so its results are the same to the bit whatever it does. Only the
memory behind the tensors differs: it is mapped from files, which the kernel writes out when it needs room.
"""

import contextlib
import ctypes
import mmap
import os
import tempfile
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from duo_scale.errors import UserError

# Weights of more bytes than this, about a billion parameters, are never held whole in a host's memory.
MOST_HOST_BYTES = 2**32
# A smaller tensor is not worth a file.
_LEAST_FILE_BYTES = 2**20


def fits_on_host(weight_bytes: int) -> bool:
    return weight_bytes <= MOST_HOST_BYTES


def room_for(weight_bytes: int) -> contextlib.AbstractContextManager[object]:
    """Returns a context in which so many bytes of tensors can be made. If need be, they lie in files."""
    return contextlib.nullcontext() if fits_on_host(weight_bytes) else _InFiles()


def release_pages(tensor: Tensor) -> None:
    """Takes a tensor that lies in a file out of this process's memory. It keeps its values."""
    if tensor.layout != torch.strided or not tensor.is_cpu:
        return
    storage = tensor.untyped_storage()
    # Only a shared mapping has a file name. Any other memory would be zeroed.
    if storage.filename is not None:
        address = ctypes.c_void_p(storage.data_ptr())
        ctypes.CDLL(None).madvise(address, ctypes.c_size_t(storage.nbytes()), mmap.MADV_DONTNEED)


class _InFiles(TorchDispatchMode):
    """Moves each new tensor into a file before any view of it can exist."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        is_new = all(output.alias_info is None for output in operator._schema.returns)
        if is_new and _is_worth_a_file(result):
            result = _in_a_file(result, has_values=operator is not torch.ops.aten.empty.memory_format)
        for value in tree_leaves((args, kwargs, result)):
            if isinstance(value, Tensor):
                release_pages(value)
        return result


def _is_worth_a_file(value: object) -> bool:
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        return False
    return value.is_cpu and value.nbytes >= _LEAST_FILE_BYTES


def _in_a_file(tensor: Tensor, has_values: bool) -> Tensor:
    """The file has no name once this returns, so it goes with its tensor, or with the process."""
    size = tensor.untyped_storage().nbytes()
    try:
        with tempfile.NamedTemporaryFile(prefix="duo-scale-weights-") as file:
            # A disk that filled up later would kill the process with SIGBUS.
            os.posix_fallocate(file.fileno(), 0, size)
            mapped = torch.from_file(file.name, shared=True, size=size, dtype=torch.uint8)
    except OSError as error:
        raise UserError(
            f"a network of this size is first made in {tempfile.gettempdir()}, which failed: "
            f"{error.strerror}. Set TMPDIR to a disk with room for 4 bytes a parameter"
        ) from None
    storage = mapped.untyped_storage()
    if has_values:
        storage.copy_(tensor.untyped_storage())
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
