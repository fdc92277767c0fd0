"""A reused CPU buffer, which stays in the cache and leaves no holes in the heap."""

import threading

import torch
from torch import Tensor

_buffers = threading.local()


def reused_matrix(rows: int, columns: int, dtype: torch.dtype, reserve: int) -> Tensor:
    """A matrix that is valid until this thread next asks for `dtype`. A new buffer has `reserve` elements or more."""
    size, name = rows * columns, str(dtype)
    buffer = getattr(_buffers, name, None)
    if buffer is None or len(buffer) < size:
        with torch.inference_mode(False):
            buffer = torch.empty(max(size, reserve), dtype=dtype, device="cpu")
        setattr(_buffers, name, buffer)
    return buffer[:size].view(rows, columns)
