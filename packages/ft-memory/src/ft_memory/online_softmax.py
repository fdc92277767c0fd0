"""Cross-entropy against a frozen head by an online softmax over the vocabulary, for a CPU in fp32.

A hidden state's gradient is the mean of the head's rows under the softmax, less its target's row. The mean is
gathered a run of rows at a time, and rescaled whenever a larger logit turns up. So no position's logits exist
whole, and many positions share each reading of the head.
"""

import torch
from torch import Tensor

from ft_memory import tiled_matmul
from ft_memory.operators import operator

# With this many rows at a time, the matmuls run at full speed and the logits stay in the cache.
_HEAD_ROWS = 1024


def _losses(hidden: Tensor, weight: Tensor, targets: Tensor, gradient: Tensor | None) -> Tensor:
    """Each position's loss, as a column like `targets`. Its gradient is written to `gradient`, if given."""
    target_rows = weight.index_select(0, targets.flatten())  # Also refuses a target outside the vocabulary.
    largest = hidden.new_full(targets.shape, torch.finfo(hidden.dtype).min)
    total, chosen = torch.zeros_like(largest), torch.zeros_like(largest)
    room = hidden.new_empty(len(hidden) * min(_HEAD_ROWS, len(weight)))
    if gradient is not None:
        gradient.zero_()
    for start in range(0, len(weight), _HEAD_ROWS):
        rows = tiled_matmul.converted(weight[start : start + _HEAD_ROWS], hidden.dtype)
        logits = torch.mm(hidden, rows.T, out=room[: len(hidden) * len(rows)].view(len(hidden), len(rows)))
        # The last run that starts at or before a target is the one that holds it.
        places = (targets - start).clamp_(0, len(rows) - 1)
        chosen = torch.where(targets >= start, logits.gather(1, places), chosen)
        before, largest = largest, torch.maximum(largest, logits.amax(1, keepdim=True))
        shrink = (before - largest).exp_()
        total.mul_(shrink).add_(logits.sub_(largest).exp_().sum(1, keepdim=True))
        if gradient is not None:
            gradient.mul_(shrink).addmm_(logits, rows)
    if gradient is not None:
        gradient.div_(total).sub_(target_rows)
    return total.log() - (chosen - largest)


losses = operator(
    "head_losses(Tensor hidden, Tensor weight, Tensor targets, Tensor(a!)? gradient) -> Tensor",
    _losses,
    lambda hidden, _, targets, __: hidden.new_empty(targets.shape),
)
