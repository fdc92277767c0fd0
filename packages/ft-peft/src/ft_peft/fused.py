"""The forward and backward of adapted layers that share their input, saving as little as possible for backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ft_peft import kernels

Factors = tuple[Tensor, Tensor]


def products(
    x: Tensor,
    weights: Sequence[Sequence[Tensor]],
    factors: Sequence[Factors] = (),
    dropped: Tensor | None = None,
) -> list[Tensor]:
    """x W^T + (dropped or x) a^T b^T for each stored weight. All are stored alike, and all or none have factors."""
    stored = [part for weight in weights for part in weight]
    if not factors:
        return list(_Products.apply(x, None, None, len(weights), *stored))
    a = factors[0][0] if len(factors) == 1 else torch.cat([a for a, _ in factors])
    bs = [b.to(x.dtype) for _, b in factors]
    return list(_Products.apply(x, dropped, a.to(x.dtype), len(weights), *bs, *stored))


class _Products(torch.autograd.Function):
    """All layers share one joined A factor, so the input is read once for them and gets one gradient."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, dropped: Tensor | None, a: Tensor | None, count: int, *rest: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.count, ctx.columns, ctx.factors = count, x.shape[1], 0 if a is None else count
        bs, weights = rest[: ctx.factors], kernels.in_groups(rest[ctx.factors :], count)
        low = None if a is None else _narrow_product(x if dropped is None else dropped, a.T)
        needs_x = any(ctx.needs_input_grad[4 + ctx.factors :]) or (a is not None and dropped is None)
        ctx.save_for_backward(x if needs_x else None, dropped, a, low, *rest)
        if low is None:
            return tuple(kernels.linear(x, weight, None, None) for weight in weights)
        lows = low.split([b.shape[1] for b in bs], 1)
        return tuple(kernels.linear(x, weights[i], lows[i], bs[i].T) for i in range(count))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, dropped, a, low, *rest = ctx.saved_tensors
        bs, stored = rest[: ctx.factors], rest[ctx.factors :]
        wants_x, wants_dropped, wants_a, _, *wants_rest = ctx.needs_input_grad
        grad_x = grad_dropped = grad_a = grad_low = None
        grad_rest: list[Tensor | None] = [None] * len(rest)
        if a is not None:
            lows, parts = low.split([b.shape[1] for b in bs], 1), []
            for index, grad in enumerate(grads):
                parts.append(_narrow_product(grad, bs[index]))
                grad_rest[index] = _b_gradient(grad, lows[index]) if wants_rest[index] else None
            grad_low = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
            grad_a = grad_low.T @ (x if dropped is None else dropped) if wants_a else None
            grad_dropped = grad_low @ a if wants_dropped else None
        if wants_x:
            through = (grad_low, a) if dropped is None else (None, None)
            grad_x = kernels.linear_backward(list(grads), stored, *through, ctx.columns)
        for index, grad in enumerate(grads):
            place = ctx.factors + index * len(stored) // ctx.count
            if wants_rest[place]:
                grad_rest[place] = (grad.T @ x).to(rest[place].dtype)
        return grad_x, grad_dropped, grad_a, None, *grad_rest


def _narrow_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`. On a CPU, a result of under 16 columns is up to twice as fast to compute transposed."""
    return (right.T @ left.T).T if left.is_cpu and right.shape[1] < 16 else left @ right


def _b_gradient(grad: Tensor, low: Tensor) -> Tensor:
    return (low.T @ grad).T if grad.is_cpu else grad.T @ low
