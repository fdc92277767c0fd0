"""The dense gated MLP."""

import torch
from torch import Tensor, nn

from ft_models.decoder.spec import MLPSpec
from ft_models.ops.activation import gated
from ft_models.ops.projection import project


class MLP(nn.Module):
    def __init__(self, hidden: int, spec: MLPSpec, dtype: torch.dtype) -> None:
        super().__init__()
        inner, bias = spec.intermediate_size, spec.bias
        self.fused, self.activation = spec.fused, spec.activation
        if self.fused:
            self.gate_up_proj = nn.Linear(hidden, 2 * inner, bias, dtype=dtype)
        else:
            self.gate_proj = nn.Linear(hidden, inner, bias, dtype=dtype)
            self.up_proj = nn.Linear(hidden, inner, bias, dtype=dtype)
        self.down_proj = nn.Linear(inner, hidden, bias, dtype=dtype)

    def forward(self, hidden: Tensor) -> Tensor:
        if self.fused:
            gate, up = project([self.gate_up_proj], hidden)[0].chunk(2, -1)
        else:
            gate, up = project([self.gate_proj, self.up_proj], hidden)
        return project([self.down_proj], gated(gate, up, self.activation))[0]
