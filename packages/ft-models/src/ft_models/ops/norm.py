"""RMSNorm, alone or joined with the residual addition before it. It saves only its input for backward.

It computes in fp32 and returns its input's dtype. `offset` is added to the weight.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ft_models.ops.operators import operator
from ft_models.ops.projection import saved_tensors


def rms_norm(
    hidden: Tensor, addend: Tensor | None, weight: Tensor, eps: float, offset: float
) -> tuple[Tensor, Tensor]:
    """The norm of `hidden + addend`, and that sum.

    Go on from the sum, even without an `addend`: the norm's backward then adds the two gradients in its one pass.
    """
    if torch.compiler.is_compiling():  # It fuses the additions itself.
        stream = hidden if addend is None else hidden + addend
        return _Alone.apply(stream, weight, eps, offset), stream
    # An autograd function costs more than one token's arithmetic.
    return (_OnStream.apply if torch.is_grad_enabled() else _on_stream)(hidden, addend, weight, eps, offset)


def _inverse_rms(wide: Tensor, eps: float) -> Tensor:
    return (torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square() / wide.shape[-1] + eps).rsqrt()


def _gain(weight: Tensor, offset: float) -> Tensor:
    """Added in fp32: next to one, bf16 has steps of 1%."""
    return weight.float() + offset if offset else weight.float()


def plain_forward(hidden: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    if hidden.is_cuda and not offset:  # Only there does torch have a fused kernel.
        return F.rms_norm(hidden, weight.shape, weight.to(hidden.dtype), eps)
    wide = hidden.float()
    return (wide * _inverse_rms(wide, eps)).mul_(_gain(weight, offset)).to(hidden.dtype)


def plain_backward(
    grad: Tensor,
    of_stream: Tensor | None,
    hidden: Tensor,
    weight: Tensor,
    eps: float,
    offset: float,
    trains: bool,
) -> tuple[Tensor, Tensor]:
    """The gradient of `hidden` with `of_stream` added, and the weight's, which is empty unless it `trains`."""
    wide, gain = hidden.float(), _gain(weight, offset)
    inverse_rms = _inverse_rms(wide, eps)
    scaled = grad.float() * inverse_rms
    product = scaled * wide
    of_weight = product.flatten(0, -2).sum(0).to(weight.dtype) if trains else weight.new_empty(0)
    along_input = product.mul_(gain).mean(-1, keepdim=True) * inverse_rms.square()
    of_hidden = scaled.mul_(gain).addcmul_(wide, along_input, value=-1)
    return (of_hidden if of_stream is None else of_hidden.add_(of_stream)).to(hidden.dtype), of_weight


def _sum_shapes(hidden: Tensor, addend: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(hidden.new_empty(hidden.shape, dtype=torch.result_type(hidden, addend)) for _ in range(2))


def _gradient_shapes(_: Tensor, __: Any, hidden: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return hidden.new_empty(hidden.shape), weight.new_empty(weight.shape if rest[-1] else 0)


_SETTINGS = "Tensor weight, float eps, float offset"
_forward = operator(
    f"rms_norm(Tensor hidden, {_SETTINGS}) -> Tensor", lambda hidden, *_: hidden.new_empty(hidden.shape)
)(plain_forward)
_backward = operator(
    f"rms_norm_backward(Tensor grad, Tensor? of_stream, Tensor hidden, {_SETTINGS}, bool trains)"
    " -> (Tensor, Tensor)",
    _gradient_shapes,
)(plain_backward)


@operator(f"add_rms_norm(Tensor hidden, Tensor addend, {_SETTINGS}) -> (Tensor, Tensor)", _sum_shapes)
def _after_adding(
    hidden: Tensor, addend: Tensor, weight: Tensor, eps: float, offset: float
) -> tuple[Tensor, Tensor]:
    stream = hidden + addend
    return plain_forward(stream, weight, eps, offset), stream


def _on_stream(
    hidden: Tensor, addend: Tensor | None, weight: Tensor, eps: float, offset: float
) -> tuple[Tensor, Tensor]:
    if addend is None:
        return _forward(hidden, weight, eps, offset), hidden
    return _after_adding(hidden, addend, weight, eps, offset)


class _OnStream(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, addend: Tensor | None, weight: Tensor, eps: float, offset: float
    ) -> tuple[Tensor, Tensor]:
        normed, stream = _on_stream(hidden, addend, weight, eps, offset)
        ctx.save_for_backward(stream, weight)
        ctx.set_materialize_grads(False)
        ctx.settings = eps, offset
        ctx.remake = lambda stream, weight: _forward(stream, weight, eps, offset)
        return normed, stream

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, of_stream: Tensor | None) -> tuple[Tensor | None, ...]:
        stream, weight = saved_tensors(ctx)
        _, adds, trains = ctx.needs_input_grad[:3]
        of_weight = None
        if grad is not None:
            eps, offset = ctx.settings
            of_stream, of_weight = _backward(grad, of_stream, stream, weight, eps, offset, trains)
        return of_stream, of_stream if adds else None, of_weight if trains else None, None, None


class _Alone(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        ctx.settings = eps, offset
        return _forward(hidden, weight, eps, offset)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, weight), (eps, offset), trains = ctx.saved_tensors, ctx.settings, ctx.needs_input_grad[1]
        of_hidden, of_weight = _backward(grad, None, hidden, weight, eps, offset, trains)
        return of_hidden, of_weight if trains else None, None, None
