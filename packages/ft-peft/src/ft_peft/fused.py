"""The forward and backward of adapted layers that share their input, saving as little as possible for backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ft_peft import kernels

Factors = tuple[Tensor, Tensor]


def products(
    x: Tensor, weights: Sequence[Sequence[Tensor]], factors: Sequence[Factors] = (), scale: float = 1.0
) -> list[Tensor]:
    """x W^T + scale x a^T b^T for each stored weight. All are stored alike, and all or none have factors."""
    stored = [part for weight in weights for part in weight]
    a, bs = None, [b.to(x.dtype) for _, b in factors]
    if factors:
        a = (factors[0][0] if len(factors) == 1 else torch.cat([a for a, _ in factors])).to(x.dtype)
    if not torch.is_grad_enabled():  # An autograd function costs about as much as one token's arithmetic.
        return kernels.linear(x, stored, len(weights), a, bs, scale)[:-1]
    return list(_Products.apply(x, a, scale, len(weights), *bs, *stored))


class _Products(torch.autograd.Function):
    """All layers share one joined A factor, so the input is read once for them and gets one gradient."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, a: Tensor | None, scale: float, count: int, *rest: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.scale, ctx.columns, ctx.factors = scale, x.shape[1], 0 if a is None else count
        bs, stored = list(rest[: ctx.factors]), list(rest[ctx.factors :])
        *outputs, low = kernels.linear(x, stored, count, a, bs, scale)
        needs_x = a is not None or any(ctx.needs_input_grad[4:])
        ctx.save_for_backward(x if needs_x else None, a, low, *rest)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, a, low, *rest = ctx.saved_tensors
        bs, stored = rest[: ctx.factors], rest[ctx.factors :]
        wants_x, wants_stored = ctx.needs_input_grad[0], ctx.needs_input_grad[4 + ctx.factors :]
        of_x, of_a, *of_bs = kernels.linear_backward(
            list(grads), stored, x, a, bs, low, ctx.scale, ctx.columns if wants_x else 0
        )
        of_stored = [
            (grads[index * len(grads) // len(stored)].T @ x).to(part.dtype) if wants_stored[index] else None
            for index, part in enumerate(stored)
        ]
        return of_x if wants_x else None, None if a is None else of_a, None, None, *of_bs, *of_stored
