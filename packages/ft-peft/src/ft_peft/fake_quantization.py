"""A linear layer's product as it will be once quantised, with straight-through gradients."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ft_peft import kernels


class Rounding(NamedTuple):
    """Weights become int4 in groups of `group_size`, and with `activations` inputs become int8."""

    group_size: int
    activations: bool

    def inputs(self, x: Tensor) -> Tensor:
        return kernels.rounded_activations(x) if self.activations else x


class RoundedProduct(torch.autograd.Function):
    """round(x) round(W + b a)^T, with the gradients that it would have if rounding changed nothing.

    The adapter is rounded together with the weight, as it will be after merging. Backward rounds both
    factors again rather than keep them.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, rounding: Rounding, a: Tensor | None, b: Tensor | None, *stored: Tensor
    ) -> Tensor:
        needs_x = a is not None or ctx.needs_input_grad[4]
        ctx.save_for_backward(x if needs_x else None, a, b, *stored)
        ctx.rounding, ctx.columns = rounding, x.shape[1]
        return kernels.rounded_linear(rounding.inputs(x), list(stored), a, b, rounding.group_size)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, a, b, *stored = ctx.saved_tensors
        wants_x, _, wants_a, wants_b, wants_weight = ctx.needs_input_grad[:5]
        grad_x = grad_a = grad_b = grad_weight = None
        if wants_x:
            grad_x = kernels.rounded_linear_backward(grad, stored, a, b, ctx.rounding.group_size, ctx.columns)
        if x is not None:
            x = ctx.rounding.inputs(x)
        if wants_weight:
            grad_weight = (grad.T @ x).to(stored[0].dtype)
        if wants_a:
            grad_a = (b.T.to(x.dtype).contiguous() @ grad.T @ x).to(a.dtype)
        if wants_b:
            grad_b = (a.to(x.dtype) @ x.T @ grad).T.to(b.dtype)
        return grad_x, None, grad_a, grad_b, grad_weight, *[None] * (len(stored) - 1)
