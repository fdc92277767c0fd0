"""The gated activations, which save only their inputs for backward."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ft_models.ops.compiling import safe_output

ACTIVATIONS = ("silu", "gelu_pytorch_tanh")


def gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    if activation != "silu":
        return _GeGLU.apply(gate, up)
    # An autograd function costs more than one token's arithmetic.
    return _SwiGLU.apply(gate, up) if torch.is_grad_enabled() else F.silu(gate).mul_(up)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return safe_output(F.silu(gate).mul_(up))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(grad, gate).mul_(up), F.silu(gate).mul_(grad)


class _GeGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return safe_output(F.gelu(gate, approximate="tanh").mul_(up))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        grad_gate = torch.ops.aten.gelu_backward(grad, gate, approximate="tanh").mul_(up)
        return grad_gate, F.gelu(gate, approximate="tanh").mul_(grad)
