"""The gated activations, which save only their inputs for backward."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ft_models.ops.operators import operator
from ft_models.ops.projection import saved_tensors

ACTIVATIONS = ("silu", "gelu_pytorch_tanh")


def gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    # An autograd function costs more than one token's arithmetic.
    return (_Gated.apply if torch.is_grad_enabled() else _forward)(gate, up, activation)


def _activated(gate: Tensor, activation: str) -> Tensor:
    return F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")


@operator(
    "gated(Tensor gate, Tensor up, str activation) -> Tensor", lambda gate, *_: gate.new_empty(gate.shape)
)
def _forward(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return _activated(gate, activation).mul_(up)


@operator(
    "gated_backward(Tensor grad, Tensor gate, Tensor up, str activation) -> (Tensor, Tensor)",
    lambda grad, *_: (grad.new_empty(grad.shape), grad.new_empty(grad.shape)),
)
def _backward(grad: Tensor, gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    if activation == "silu":
        sloped = torch.ops.aten.silu_backward(grad, gate)
    else:
        sloped = torch.ops.aten.gelu_backward(grad, gate, approximate="tanh")
    return sloped.mul_(up), _activated(gate, activation).mul_(grad)


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: str) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        ctx.remake = lambda gate, up: _forward(gate, up, activation)
        return _forward(gate, up, activation)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        gate, up = saved_tensors(ctx)
        return *_backward(grad, gate, up, ctx.activation), None
