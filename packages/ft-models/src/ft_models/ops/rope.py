"""Applying rotary position embeddings, with the norm that some models put on each head before them."""

from typing import Any

import torch
from torch import Tensor

from ft_models.ops import norm
from ft_models.ops.operators import operator


def rotate(
    heads: Tensor,
    cos: Tensor,
    sin: Tensor,
    weight: Tensor | None = None,
    eps: float = 0.0,
    offset: float = 0.0,
) -> Tensor:
    """Rotate (tokens, heads, head_dim): of n angles, the i-th turns elements i and i + n.

    With a `weight`, each head goes through an RMSNorm first.
    """
    return (_Rotation.apply if torch.is_grad_enabled() else _forward)(heads, cos, sin, weight, eps, offset)


def _turn(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    width = 2 * cos.shape[-1]
    if width < heads.shape[-1]:
        return torch.cat([_turn(heads[..., :width], cos, sin), heads[..., width:]], -1)
    halves = heads.unflatten(-1, (2, -1))
    turned = halves * cos.unsqueeze(-2)
    turned[..., 0, :].addcmul_(halves[..., 1, :], sin, value=-1)
    turned[..., 1, :].addcmul_(halves[..., 0, :], sin)
    return turned.flatten(-2).to(heads.dtype)


def _gradient_shapes(grad: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *_, weight, _, _, trains = rest
    return grad.new_empty(grad.shape), weight.new_empty(weight.shape) if trains else grad.new_empty(0)


_SETTINGS = "Tensor cos, Tensor sin, Tensor? weight, float eps, float offset"


@operator(f"rotate(Tensor heads, {_SETTINGS}) -> Tensor", lambda heads, *_: heads.new_empty(heads.shape))
def _forward(
    heads: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None, eps: float, offset: float
) -> Tensor:
    return _turn(heads if weight is None else norm.plain_forward(heads, weight, eps, offset), cos, sin)


@operator(
    f"rotate_backward(Tensor grad, Tensor? heads, {_SETTINGS}, bool trains) -> (Tensor, Tensor)",
    _gradient_shapes,
)
def _backward(
    grad: Tensor,
    heads: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    weight: Tensor | None,
    eps: float,
    offset: float,
    trains: bool,
) -> tuple[Tensor, Tensor]:
    """The gradient of a rotation is the opposite rotation, which costs a third of autograd's copies."""
    turned = _turn(grad, cos, -sin)
    if heads is None or weight is None:
        return turned, grad.new_empty(0)
    return norm.plain_backward(turned, None, heads, weight, eps, offset, trains)


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None, eps: float, offset: float
    ) -> Tensor:
        ctx.save_for_backward(None if weight is None else heads, cos, sin, weight)
        ctx.settings = eps, offset
        return _forward(heads, cos, sin, weight, eps, offset)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (heads, cos, sin, weight), (eps, offset) = ctx.saved_tensors, ctx.settings
        trains = weight is not None and ctx.needs_input_grad[3]
        of_heads, of_weight = _backward(grad, heads, cos, sin, weight, eps, offset, trains)
        return of_heads, None, None, of_weight if trains else None, None, None
