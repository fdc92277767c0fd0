"""torchao's integer quantisation: symmetric int4 weights in groups, and asymmetric int8 activations by token.

A weight is two plain tensors with one row per output feature:

    codes   uint8  (rows, groups * group_size / 2)   two values plus 8 a byte, the first in the low half
    scales  fp32   (rows, groups)                    a weight is its value times its group's scale

Where the group size does not divide a row, zeros fill the last group. They do not change its scale.
"""

import functools
import logging
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_LOWEST, _HIGHEST = -8, 7


@functools.cache
def primitives() -> Any:
    """Importing torchao takes seconds, and makes torch log deprecations that a user can do nothing about."""
    pytree_logger = logging.getLogger("torch.utils._pytree")
    was_disabled, pytree_logger.disabled = pytree_logger.disabled, True
    try:
        from torchao.quantization import quant_primitives
    finally:
        pytree_logger.disabled = was_disabled
    return quant_primitives


def _quantize(weight: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
    ao, block = primitives(), (1, group_size)
    missing = -weight.shape[1] % group_size
    padded = F.pad(weight, (0, missing)) if missing else weight
    # Plain SYMMETRIC puts a group's most negative weight at exactly -7.5, where its last bit picks the value.
    # A run would then depend on its number of processes, and a conversion on its device.
    mapping = ao.MappingType.SYMMETRIC_NO_CLIPPING_ERR
    scales, zeros = ao.choose_qparams_affine(
        padded, mapping, block, torch.int8, _LOWEST, _HIGHEST, zero_point_dtype=torch.int8
    )
    values = ao.quantize_affine(padded, block, scales, zeros, torch.int8, _LOWEST, _HIGHEST)
    return values, scales.view(len(weight), -1)


def _scaled(values: Tensor, scales: Tensor, columns: int) -> Tensor:
    return values.float().view(*scales.shape, -1).mul_(scales[..., None]).flatten(1)[:, :columns]


def rounded(weight: Tensor, group_size: int) -> Tensor:
    """What `decode` gives after `encode`."""
    return _scaled(*_quantize(weight, group_size), weight.shape[1])


def encode(weight: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
    values, scales = _quantize(weight, group_size)
    codes = values.sub_(_LOWEST).view(torch.uint8)
    return codes[:, 0::2].add(codes[:, 1::2], alpha=16), scales


def decode(codes: Tensor, scales: Tensor, columns: int) -> Tensor:
    values = torch.stack([codes & 15, codes >> 4], -1).view(torch.int8).add_(_LOWEST)
    return _scaled(values, scales, columns)


def rounded_activations(x: Tensor) -> Tensor:
    ao, block = primitives(), (1, x.shape[1])
    wide = x.float().contiguous()
    scales, zeros = ao.choose_qparams_affine(
        wide, ao.MappingType.ASYMMETRIC, block, torch.int8, zero_point_dtype=torch.int8
    )
    values = ao.quantize_affine(wide, block, scales, zeros, torch.int8)
    return ao.dequantize_affine(values, block, scales, zeros, torch.int8).to(x.dtype)
