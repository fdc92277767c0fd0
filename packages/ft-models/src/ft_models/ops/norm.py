"""RMSNorm, which saves only its input and one number a token for backward."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ft_models.ops.compiling import safe_output

_SPARE_ELEMENTS = 128


def rms_norm(hidden: Tensor, weight: Tensor, eps: float, offset: float | None = None) -> Tensor:
    """Computes in fp32 and returns the input's dtype. `offset` is added to the weight."""
    if offset is not None:  # Added in fp32: next to one, bf16 has steps of 1%.
        return _RMSNorm.apply(hidden, weight.float() + offset, eps)
    if hidden.is_cuda:  # Only there does torch have a fused kernel.
        return F.rms_norm(hidden, weight.shape, weight.to(hidden.dtype), eps)
    return _RMSNorm.apply(hidden, weight, eps)


def _scaled(hidden: Tensor, factors: Tensor) -> Tensor:
    """`hidden * factors`, allocated with spare room: glibc reuses a freed block only for a slightly smaller one."""
    if not hidden.is_cpu or torch.compiler.is_compiling():
        return hidden * factors
    roomy = hidden.new_empty(hidden.numel() + _SPARE_ELEMENTS).resize_(hidden.shape)
    return torch.mul(hidden, factors, out=roomy)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = hidden.float()
        length = torch.linalg.vector_norm(wide, dim=-1, keepdim=True)
        inverse_rms = (length.square() / wide.shape[-1] + eps).rsqrt()
        ctx.save_for_backward(hidden, weight, inverse_rms)
        return safe_output(_scaled(wide, inverse_rms).mul_(weight.float()).to(hidden.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        hidden, weight, inverse_rms = ctx.saved_tensors
        wide, gain = hidden.float(), weight.float()
        scaled = grad.float() * inverse_rms
        product = scaled * wide
        grad_weight = product.flatten(0, -2).sum(0).to(weight.dtype) if ctx.needs_input_grad[1] else None
        along_input = product.mul_(gain).mean(-1, keepdim=True) * inverse_rms.square()
        grad_hidden = scaled.mul_(gain).addcmul_(wide, along_input, value=-1)
        return grad_hidden.to(hidden.dtype), grad_weight, None
