"""The norm layer."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ft_models.ops.norm import rms_norm

# Mixers and MLPs call the norm before them themselves, so that backward can recompute its output.
Norm = Callable[[Tensor], Tensor]


def unchanged(hidden: Tensor) -> Tensor:
    return hidden


class RMSNorm(nn.Module):
    """Computes in fp32 and returns the input's dtype, whatever the weight is stored in."""

    def __init__(self, size: int, eps: float, dtype: torch.dtype, offset: float = 0.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((size,), 1 - offset, dtype=dtype))
        self.eps, self.offset = eps, offset or None

    def forward(self, hidden: Tensor) -> Tensor:
        return rms_norm(hidden, self.weight, self.eps, self.offset)
