"""Pinned host memory in slabs, as torch's allocator rounds each request up to a power of two."""

import itertools
import mmap
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 256
_FOR_ALL_DEVICES = 1  # cudaHostRegisterPortable


def aligned(size: int, alignment: int = _ALIGNMENT) -> int:
    return -(size // -alignment) * alignment


def host_tensors(like: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Empty tensors of these shapes and dtypes in one slab, which is pinned for a CUDA `device` while any lives."""
    starts = [0, *itertools.accumulate(aligned(tensor.nbytes) for tensor in like)]
    # Whole pages of its own, since a page cannot be pinned twice.
    size = aligned(starts.pop(), mmap.PAGESIZE)
    memory = np.empty(size + mmap.PAGESIZE, np.uint8)
    slab = memory[-memory.ctypes.data % mmap.PAGESIZE :][:size]
    if device.type == "cuda" and size:
        with torch.cuda.device(device):
            torch.cuda.check_error(
                torch.cuda.cudart().cudaHostRegister(slab.ctypes.data, size, _FOR_ALL_DEVICES)
            )
        weakref.finalize(memory, _unpin, slab.ctypes.data, device).atexit = False
    return [
        torch.from_numpy(slab[start : start + tensor.nbytes]).view(tensor.dtype).view(tensor.shape)
        if tensor.numel()
        else torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        for start, tensor in zip(starts, like, strict=True)
    ]


def _unpin(address: int, device: torch.device) -> None:
    with torch.cuda.device(device):
        torch.cuda.synchronize()  # A copy from it may still run.
        torch.cuda.cudart().cudaHostUnregister(address)
