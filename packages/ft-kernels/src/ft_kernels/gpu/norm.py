"""RMSNorm, with the residual addition before it or RoPE after it, in one pass each way.

One pair of kernels serves all cases: a step whose tensors are None is left out when they compile.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ft_kernels.gpu.launching import launch, takes
from ft_kernels.norms import NormKernels, Steps

# The values that one program holds at a time, and the widest row that fits its registers.
_TILE, _WIDEST = 2048, 16384
# A weight's gradient is summed over this many tiles in each program, and then over the programs.
_SUMMED_TILES = 16


def _takes(first: Tensor, _: Steps) -> bool:
    return takes(first) and first.shape[-1] <= _WIDEST


def _launch_forward(
    hidden: Tensor, addend: Tensor | None, steps: Steps, out: Tensor, stream: Tensor | None
) -> None:
    cos, sin, weight, eps, offset = steps
    _run(_forward, hidden, cos, 1, addend, weight, cos, sin, out, stream, eps, offset)


def _launch_backward(
    grad: Tensor, of_stream: Tensor | None, hidden: Tensor | None, steps: Steps, out: Tensor, trains: bool
) -> Tensor | None:
    (cos, sin, weight, eps, offset), tiles = steps, _SUMMED_TILES if trains else 1
    sums = grad.new_empty(_programs(grad, tiles), grad.shape[-1], dtype=torch.float32) if trains else None
    _run(
        _backward, grad, cos, tiles, of_stream, hidden, weight, cos, sin, out, sums, eps, offset, TILES=tiles
    )
    return sums


KERNELS = NormKernels(_takes, _launch_forward, _launch_backward)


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
        first,
        *rest,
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
