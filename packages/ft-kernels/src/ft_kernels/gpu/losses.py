"""Cross-entropy and its gradient in two readings of the logits, with no fp32 copy of them."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ft_kernels.gpu.launching import launch, takes
from ft_kernels.self_check import IGNORED

_BLOCK, _WARPS = 8192, 16


def cross_entropy(logits: Tensor, softcap: float | None, targets: Tensor) -> Any:
    if not (takes(logits) and logits.is_contiguous()):
        return NotImplemented
    losses = logits.new_empty(targets.shape, dtype=torch.float32)
    block = min(_BLOCK, triton.next_power_of_2(logits.shape[1]))
    launch(
        _cross_entropy,
        (len(logits),),
        *(logits, targets.contiguous(), losses, softcap),
        WIDTH=logits.shape[1],
        BLOCK=block,
        IGNORED=IGNORED,
        num_warps=_WARPS if block == _BLOCK else 4,
    )
    return losses


@triton.jit
def _capped(places: tl.tensor, inside: tl.tensor, softcap: float | None) -> tuple[tl.tensor, tl.tensor]:
    """The logits there after any cap, and the cap's slope."""
    logits = tl.load(places, inside, 0.0).to(tl.float32)
    slope = 1.0
    if softcap is not None:
        tanh = 2 * tl.sigmoid(2 * logits / softcap) - 1
        logits, slope = softcap * tanh, 1 - tanh * tanh
    return logits, slope


@triton.jit
def _cross_entropy(
    logits: tl.tensor,
    targets: tl.tensor,
    losses: tl.tensor,
    softcap: float | None,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    IGNORED: tl.constexpr,
) -> None:
    position = tl.program_id(0).to(tl.int64)
    row, target = logits + position * WIDTH, tl.load(targets + position)
    known = (target >= 0) & (target < WIDTH)
    chosen = _capped(row + target, known, softcap)[0]
    largest, total = tl.full((), -3e38, tl.float32), tl.zeros((), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = _capped(row + columns, columns < WIDTH, softcap)[0]
        values = tl.where(columns < WIDTH, values, -float("inf"))
        larger = tl.maximum(largest, tl.max(values))
        total = total * tl.exp(largest - larger) + tl.sum(tl.exp(values - larger))
        largest = larger
    # A target outside the vocabulary cannot raise an error here, so its loss is NaN.
    loss = tl.where(known, tl.log(total) - (chosen - largest), float("nan"))
    tl.store(losses + position, tl.where(target == IGNORED, 0.0, loss))
    tl.debug_barrier()  # Every thread must have read the target's logit before one overwrites it.
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values, slope = _capped(row + columns, columns < WIDTH, softcap)
        gradient = (tl.exp(values - largest) * (1 / total) - tl.where(columns == target, 1.0, 0.0)) * slope
        tl.store(row + columns, tl.where(target == IGNORED, 0.0, gradient), columns < WIDTH)
