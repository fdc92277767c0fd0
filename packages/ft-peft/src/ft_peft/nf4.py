"""The NF4 format: 4-bit codes in blocks of 64 along each row, with doubly quantised scales.

A weight is three plain tensors with one row per output feature, so any run of rows is itself a valid
weight and sharding, compiling and saving need no tensor subclass:

    codes        uint8  (rows, blocks * 32)   two codes a byte, as bitsandbytes packs them
    block_codes  uint8  (rows, blocks)        a block's scale is row_scale * (block_code / 255) ** 2
    row_scales   bf16   (rows, 1)

That is 4.125 + 16 / columns bits a weight. The square keeps small blocks precise in a row with outliers.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses import FakeTensor

from ft_peft.scratch_buffer import reused_matrix

BLOCK = 64
# What each code stands for, as in bitsandbytes.
_LEVELS = (
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)
# Fine enough that a value gets the second-nearest code only when it is within 1e-4 of a boundary.
_BINS_PER_UNIT = 8192
_CHUNK_ELEMENTS = 2**20


def empty(rows: int, columns: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    blocks = -(columns // -BLOCK)
    return (
        torch.empty(rows, blocks * BLOCK // 2, dtype=torch.uint8, device=device),
        torch.empty(rows, blocks, dtype=torch.uint8, device=device),
        torch.empty(rows, 1, dtype=torch.bfloat16, device=device),
    )


@torch.no_grad()
def encode(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Quantise a few rows at a time, so that no fp32 copy of the whole weight is made."""
    rows, columns = weight.shape
    parts = empty(rows, columns, weight.device)
    step = max(1, _CHUNK_ELEMENTS // columns)
    for start in range(0, rows, step):
        for part, values in zip(parts, _encode_rows(weight[start : start + step]), strict=True):
            part[start : start + step] = values
    return parts


def _encode_rows(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    tiny = torch.finfo(torch.float32).tiny
    blocks = F.pad(rows.float(), (0, -rows.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK))
    largest = blocks.abs().amax(-1)
    row_scales = largest.amax(-1, keepdim=True).bfloat16()
    block_codes = (largest / row_scales.float().clamp(min=tiny)).sqrt().mul(255).round().clamp(1, 255).byte()
    units = blocks / _scales(block_codes, row_scales).clamp(min=tiny).unsqueeze(-1)
    bins = units.clamp_(-1, 1).add_(1).mul_(_BINS_PER_UNIT).int()
    pairs = _code_of_bin(rows.device).index_select(0, bins.flatten()).view(len(rows), -1, 2)
    return pairs[..., 1].add(pairs[..., 0], alpha=16), block_codes, row_scales


def decode(
    codes: Tensor, block_codes: Tensor, row_scales: Tensor, columns: int, dtype: torch.dtype
) -> Tensor:
    shape = len(codes), codes.shape[1] * 2
    traced = torch.compiler.is_compiling() or isinstance(codes, FakeTensor)
    if codes.is_cpu and dtype == torch.float32 and not traced:
        return decode_into(codes.new_empty(shape, dtype=dtype), codes, block_codes, row_scales)[:, :columns]
    scales = _scales(block_codes, row_scales).flatten()
    return _kernel()(codes, scales, BLOCK, "nf4", shape, dtype)[:, :columns]


def decode_into(out: Tensor, codes: Tensor, block_codes: Tensor, row_scales: Tensor) -> Tensor:
    """Decode on a CPU into an fp32 buffer that has two values for each byte of `codes`.

    bitsandbytes is a little faster, but its import takes 190 MB and its fresh results leave holes in the heap.
    """
    scales = _scales(block_codes, row_scales).unsqueeze(-1)
    step = max(1, _CHUNK_ELEMENTS // out.shape[1])
    for start in range(0, len(codes), step):
        rows = slice(start, start + step)
        values = out[rows]
        indices = reused_matrix(len(values), codes.shape[1], torch.int64, _CHUNK_ELEMENTS // 2)
        indices.copy_(codes[rows])
        torch.gather(_pair_of_byte().expand(len(indices), -1), 1, indices, out=values.view(torch.int64))
        values.view(len(values), -1, BLOCK).mul_(scales[rows])
    return out


def _scales(block_codes: Tensor, row_scales: Tensor) -> Tensor:
    return block_codes.float().square_().mul_(row_scales.float() / 255**2)


@functools.cache
def _kernel() -> Any:
    import bitsandbytes  # noqa: F401  (registers the operator)

    return torch.ops.bitsandbytes.dequantize_4bit.default


def _levels() -> Tensor:
    return torch.tensor(_LEVELS, dtype=torch.float32, device="cpu")


@functools.cache
def _pair_of_byte() -> Tensor:
    """The bits of each byte's two values as one number, so that one look-up moves both."""
    return torch.cartesian_prod(_levels(), _levels()).view(torch.int64).flatten()


@functools.cache
def _code_of_bin(device: torch.device) -> Tensor:
    """The nearest code for each bin of values. bitsandbytes' search takes minutes for a large model on a CPU."""
    values = _levels()
    centres = (torch.arange(2 * _BINS_PER_UNIT + 1, device="cpu") + 0.5) / _BINS_PER_UNIT - 1
    return torch.bucketize(centres, (values[1:] + values[:-1]) / 2).byte().to(device)
