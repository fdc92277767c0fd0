"""Starting a Triton kernel."""

from typing import Any

import torch
from torch import Tensor

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def takes(first: Tensor, *others: Tensor | None) -> bool:
    """Whether there is work, and all these tensors have one dtype that the kernels read."""
    alike = all(other is None or other.dtype == first.dtype for other in others)
    return alike and first.dtype in _DTYPES and first.numel() > 0


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, /, *arguments: Any, **constants: Any) -> None:
    # Triton launches on the current device, whichever holds the tensors.
    with torch.cuda.device(first.device if first.is_cuda else -1):
        kernel[grid](first, *arguments, **constants, enable_fp_fusion=True)
