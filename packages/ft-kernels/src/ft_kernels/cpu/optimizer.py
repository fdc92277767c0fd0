"""AdamW on bf16 weights and moments."""

import struct
from typing import Any

import torch
from torch import Tensor

from ft_kernels.cpu.library import address, call

# The fields of `adamw` in adamw.c.
_FIELDS = struct.Struct("9q6d")
_NOISE_PERIOD = 2**16


def adamw(
    held: list[Tensor], grad: Tensor, step: Tensor, noise: Tensor, starts: list[int], *options: float
) -> Any:
    alike = all((each.dtype, each.shape) == (torch.bfloat16, grad.shape) for each in (*held, grad))
    dense = all(each.is_contiguous() for each in (*held, grad))
    if not (alike and dense and len(noise) >= 3 * _NOISE_PERIOD):
        return NotImplemented
    places = [start % _NOISE_PERIOD for start in starts]
    call(
        "ft_adamw",
        _FIELDS.pack(*map(address, (*held, grad, noise)), *places, grad.numel(), float(step), *options),
    )
    return None
