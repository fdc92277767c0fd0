"""Cross-entropy, of logits that exist or against a frozen head whose logits never exist whole."""

from typing import Any

import torch
from torch import Tensor

from ft_kernels import state
from ft_kernels.cpu.library import all_fp32, call
from ft_kernels.cpu.matrix import ABSENT, is_plain, matrix
from ft_kernels.cpu.products import Sum, in_int16
from ft_kernels.memory import empty

# A run's logits stay in the cache, and its rows are whole blocks and whole panels of the products.
_HEAD_ROWS = 1536
_LOWEST = torch.finfo(torch.float32).min


def cross_entropy(logits: Tensor, softcap: float | None, targets: Tensor) -> Any:
    if softcap is not None or not (
        all_fp32(logits) and logits.is_contiguous() and bool((targets >= 0).all())
    ):
        return NotImplemented
    chosen = logits.gather(1, targets)
    largest, total = torch.full_like(chosen, _LOWEST), torch.zeros_like(chosen)
    call("ft_softmax_run", matrix(logits).fields, largest.data_ptr(), total.data_ptr(), ABSENT)
    logits.mul_(1 / total).scatter_add_(1, targets, torch.full_like(chosen, -1))
    return total.log() - (chosen - largest)


def head_losses(hidden: Tensor, weight: Tensor, targets: Tensor, gradient: Tensor | None) -> Any:
    fits = gradient is None or (gradient.shape == hidden.shape and gradient.is_contiguous())
    if not (state.int16() and all_fp32(hidden, gradient) and is_plain(weight) and fits):
        return NotImplemented
    target_rows = weight.index_select(0, targets.flatten())  # Also refuses a target outside the vocabulary.
    largest = hidden.new_full((len(hidden), 1), _LOWEST)
    total, chosen = torch.zeros_like(largest), torch.zeros_like(largest)
    room = empty(hidden, len(hidden), min(_HEAD_ROWS, len(weight)))
    sums = ABSENT if gradient is None else matrix(gradient.zero_()).fields
    for start in range(0, len(weight), _HEAD_ROWS):
        run = matrix(weight[start : start + _HEAD_ROWS])
        logits = room[:, : run.rows]
        in_int16([Sum(matrix(logits), [(matrix(hidden), run)])])
        places = (targets - start).clamp_(0, run.rows - 1)
        elsewhere = places != targets - start
        chosen = torch.where(elsewhere, chosen, logits.gather(1, places))
        call("ft_softmax_run", matrix(logits).fields, largest.data_ptr(), total.data_ptr(), sums)
        if gradient is not None:
            # The target's own row is added exactly below. Its rounding would swamp a confident token's gradient.
            logits.scatter_(1, places, logits.gather(1, places) * elsewhere)
            in_int16([Sum(matrix(gradient), [(matrix(logits), run.T)], add=True)])
    losses = total.log() - (chosen - largest)
    if gradient is not None:
        gradient.div_(total).addcmul_(target_rows, (-losses).expm1())
    return losses
