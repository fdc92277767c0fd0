"""RMSNorm, with the residual addition before it or RoPE after it, in one pass each way.

One pair of kernels serves all cases: a step whose tensors are None is left out when they compile.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ft_kernels.gpu.launching import launch, takes

# The values that one program holds at a time, and the widest row that fits its registers.
_TILE, _WIDEST = 2048, 16384
# A weight's gradient is summed over this many tiles in each program, and then over the programs.
_SUMMED_TILES = 16


def rms_norm(hidden: Tensor, weight: Tensor, eps: float, offset: float) -> Any:
    return rotate(hidden, None, None, weight, eps, offset)


def add_rms_norm(hidden: Tensor, addend: Tensor, weight: Tensor, eps: float, offset: float) -> Any:
    if not _takes(hidden, addend):
        return NotImplemented
    out, stream = hidden.new_empty(hidden.shape), hidden.new_empty(hidden.shape)
    _run(_forward, hidden, None, 1, addend, weight, None, None, out, stream, eps, offset)
    return out, stream


def rotate(
    heads: Tensor, cos: Tensor | None, sin: Tensor | None, weight: Tensor | None, eps: float, offset: float
) -> Any:
    if not _takes(heads):
        return NotImplemented
    out = heads.new_empty(heads.shape)
    _run(_forward, heads, cos, 1, None, weight, cos, sin, out, None, eps, offset)
    return out


def rms_norm_backward(grad: Tensor, of_stream: Tensor | None, hidden: Tensor, *settings: Any) -> Any:
    return _gradients(grad, of_stream, hidden, None, None, *settings)


def rotate_backward(grad: Tensor, heads: Tensor | None, cos: Tensor, sin: Tensor, *settings: Any) -> Any:
    return _gradients(grad, None, heads, cos, sin, *settings)


def _gradients(
    grad: Tensor,
    of_stream: Tensor | None,
    hidden: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    weight: Tensor | None,
    eps: float,
    offset: float,
    trains: bool,
) -> Any:
    if not _takes(grad, of_stream, hidden):
        return NotImplemented
    tiles, out = _SUMMED_TILES if trains else 1, grad.new_empty(grad.shape)
    sums = grad.new_empty(_programs(grad, tiles), grad.shape[-1], dtype=torch.float32) if trains else None
    _run(
        _backward, grad, cos, tiles, of_stream, hidden, weight, cos, sin, out, sums, eps, offset, TILES=tiles
    )
    like = grad if weight is None else weight
    return out, like.new_empty(0) if sums is None else sums.sum(0).to(like.dtype)


def _takes(first: Tensor, *others: Tensor | None) -> bool:
    alike = all(other is None or other.shape == first.shape for other in others)
    return alike and takes(first, *others) and first.shape[-1] <= _WIDEST


def _tile(values: Tensor) -> tuple[int, int]:
    block = triton.next_power_of_2(values.shape[-1])
    return max(1, _TILE // block), block


def _programs(values: Tensor, tiles: int) -> int:
    return triton.cdiv(values.numel() // values.shape[-1], _tile(values)[0] * tiles)


def _run(kernel: Any, first: Tensor, cos: Tensor | None, tiles: int, *rest: Any, **constants: int) -> None:
    width, (rows, block) = first.shape[-1], _tile(first)
    launch(
        kernel,
        (_programs(first, tiles),),
        *(each.contiguous() if isinstance(each, Tensor) else each for each in (first, *rest)),
        first.numel() // width,
        **{"WIDTH": width, "ROWS": rows, "BLOCK": block, **constants},
        HEADS=1 if cos is None else first.shape[1],
        ANGLES=0 if cos is None else cos.shape[-1],
        num_warps=min(16, rows * block // 512),
    )


@triton.jit
def _load(start: tl.tensor, offsets: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(start + offsets, inside, 0.0).to(tl.float32)


@triton.jit
def _turning(
    cos: tl.tensor,
    sin: tl.tensor,
    tokens: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
    ANGLES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Where RoPE turns, the column that each is mixed with, and the factors of itself and of that partner."""
    turns = inside & (columns < 2 * ANGLES)
    angles = tokens * ANGLES + columns % ANGLES
    own = tl.load(cos + angles, turns, 1.0).to(tl.float32)
    partners = tl.where(columns < ANGLES, -1.0, 1.0) * _load(sin, angles, turns)
    return turns, (columns + ANGLES) % (2 * ANGLES), own, partners


@triton.jit(do_not_specialize=["count"])
def _forward(
    hidden: tl.tensor,
    addend: tl.tensor | None,
    weight: tl.tensor | None,
    cos: tl.tensor | None,
    sin: tl.tensor | None,
    out: tl.tensor,
    stream: tl.tensor,
    eps: float,
    offset: float,
    count: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    HEADS: tl.constexpr,
    ANGLES: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    places, inside = rows * WIDTH + columns, (rows < count) & (columns < WIDTH)
    values = _load(hidden, places, inside)
    if addend is not None:
        # The norm is that of the rounded sum, which is all that backward has.
        rounded = (values + _load(addend, places, inside)).to(stream.dtype.element_ty)
        tl.store(stream + places, rounded, inside)
        values = rounded.to(tl.float32)
    if weight is not None:
        inverse_rms = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
        values *= inverse_rms * (_load(weight, columns, columns < WIDTH) + offset)
    if cos is not None:
        turns, partner, own_factor, partner_factor = _turning(
            cos, sin, rows // HEADS, columns, inside, ANGLES
        )
        if weight is not None:
            partner_factor *= inverse_rms * (_load(weight, partner, columns < WIDTH) + offset)
        values = values * own_factor + _load(hidden, rows * WIDTH + partner, turns) * partner_factor
    tl.store(out + places, values, inside)


@triton.jit(do_not_specialize=["count"])
def _backward(
    grad: tl.tensor,
    of_stream: tl.tensor | None,
    hidden: tl.tensor | None,
    weight: tl.tensor | None,
    cos: tl.tensor | None,
    sin: tl.tensor | None,
    out: tl.tensor,
    sums: tl.tensor | None,
    eps: float,
    offset: float,
    count: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    HEADS: tl.constexpr,
    ANGLES: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    program, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    of_weight = tl.zeros((ROWS, BLOCK), tl.float32)
    for tile in range(TILES):
        rows = (program * TILES + tile) * ROWS + tl.arange(0, ROWS)[:, None]
        places, inside = rows * WIDTH + columns, (rows < count) & (columns < WIDTH)
        gradient = _load(grad, places, inside)
        if cos is not None:
            turns, partner, own_factor, partner_factor = _turning(
                cos, sin, rows // HEADS, columns, inside, ANGLES
            )
            gradient = gradient * own_factor - _load(grad, rows * WIDTH + partner, turns) * partner_factor
        if weight is not None:
            values = _load(hidden, places, inside)
            inverse_rms = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
            unit = tl.where(inside, values * inverse_rms, 0.0)
            of_weight += gradient * unit
            gradient *= _load(weight, columns, columns < WIDTH) + offset
            gradient = (gradient - unit * (tl.sum(gradient * unit, 1, keep_dims=True) / WIDTH)) * inverse_rms
        if of_stream is not None:
            gradient += _load(of_stream, places, inside)
        tl.store(out + places, gradient, inside)
    if sums is not None:
        tl.store(sums + program * WIDTH + columns, tl.sum(of_weight, 0, keep_dims=True), columns < WIDTH)
