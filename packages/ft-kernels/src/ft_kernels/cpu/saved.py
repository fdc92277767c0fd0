"""Activations that wait for backward in 16 bits."""

from typing import Any

import torch
from torch import Tensor

from ft_kernels.cpu.library import all_fp32, call
from ft_kernels.memory import empty

_GROUP = 64


def compress(groups: Tensor) -> Any:
    if not (all_fp32(groups) and groups.shape[1:] == (_GROUP,) and groups.is_contiguous()):
        return NotImplemented
    codes, steps = empty(groups, dtype=torch.int16), groups.new_empty(len(groups), 1)
    call("ft_compress", groups.data_ptr(), steps.data_ptr(), codes.data_ptr(), len(groups))
    return codes, steps


def expand(codes: Tensor, steps: Tensor) -> Any:
    """Of what `compress` gave."""
    if codes.shape[1:] != (_GROUP,):
        return NotImplemented
    groups = empty(codes, dtype=torch.float32)
    call("ft_expand", groups.data_ptr(), steps.data_ptr(), codes.data_ptr(), len(groups))
    return groups
