"""Applying rotary position embeddings."""

from typing import Any

import torch
from torch import Tensor


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate (tokens, heads, head_dim): of n angles, the i-th turns elements i and i + n."""
    width = 2 * cos.shape[-1]
    if width < heads.shape[-1]:
        return torch.cat([rotate(heads[..., :width], cos, sin), heads[..., width:]], -1)
    return _Rotation.apply(heads, cos, sin)


def rotation_matrix(cos: Tensor, sin: Tensor, head_dim: int) -> Tensor:
    """One position's rotation as a factor on the right: a single operation, where `rotate` takes a dozen."""
    identity = torch.eye(head_dim, dtype=cos.dtype, device=cos.device)
    return rotate(identity[None], cos, sin)[0]


def _turn(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    halves = heads.unflatten(-1, (2, -1))
    turned = halves * cos.unsqueeze(-2)
    turned[..., 0, :].addcmul_(halves[..., 1, :], sin, value=-1)
    turned[..., 1, :].addcmul_(halves[..., 0, :], sin)
    return turned.flatten(-2)


class _Rotation(torch.autograd.Function):
    """The gradient of a rotation is the opposite rotation, which costs a third of autograd's copies."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turn(heads, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _turn(grad, cos, -sin), None, None
