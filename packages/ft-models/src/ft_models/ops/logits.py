"""The logits of a few positions, without gradients."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ft_models.api import Head
from ft_models.ops.operators import operator

# A head that is stored in another dtype is converted this many elements at a time.
_TILE_ELEMENTS = 2**21


def logits_of(hidden: Tensor, head: Head) -> Tensor:
    """In fp32."""
    return head.finished(
        hidden if head.weight is None else _product(hidden, head.weight), hidden, torch.float32
    )


@operator(
    "head_product(Tensor hidden, Tensor weight) -> Tensor",
    lambda hidden, weight: hidden.new_empty(hidden.shape[0], weight.shape[0]),
)
def _product(hidden: Tensor, weight: Tensor) -> Tensor:
    if weight.dtype == hidden.dtype:
        return F.linear(hidden, weight)
    tiles = weight.split(max(1, _TILE_ELEMENTS // weight.shape[1]))
    return torch.cat([F.linear(hidden, tile.to(hidden.dtype)) for tile in tiles], 1)
