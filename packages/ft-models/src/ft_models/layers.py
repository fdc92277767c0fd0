"""RMSNorm and SwiGLU, each saving only its inputs for backward."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class RMSNorm(nn.Module):
    """Computes in fp32 and returns the input's dtype, whatever the weight is stored in."""

    def __init__(self, size: int, eps: float, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size, dtype=dtype))
        self.eps = eps

    def forward(self, hidden: Tensor) -> Tensor:
        if hidden.is_cuda:  # Only there does torch have a fused kernel.
            return F.rms_norm(hidden, self.weight.shape, self.weight.to(hidden.dtype), self.eps)
        return _RMSNorm.apply(hidden, self.weight, self.eps)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = hidden.float()
        length = torch.linalg.vector_norm(wide, dim=-1, keepdim=True)
        inverse_rms = (length.square() / wide.shape[-1] + eps).rsqrt()
        ctx.save_for_backward(hidden, weight, inverse_rms)
        return (wide * inverse_rms).mul_(weight.float()).to(hidden.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        hidden, weight, inverse_rms = ctx.saved_tensors
        wide, gain = hidden.float(), weight.float()
        scaled = grad.float() * inverse_rms
        product = scaled * wide
        grad_weight = product.sum(0).to(weight.dtype) if ctx.needs_input_grad[1] else None
        along_input = product.mul_(gain).mean(-1, keepdim=True) * inverse_rms.square()
        grad_hidden = scaled.mul_(gain).addcmul_(wide, along_input, value=-1)
        return grad_hidden.to(hidden.dtype), grad_weight, None


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return _SwiGLU.apply(gate, up)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(grad, gate).mul_(up), F.silu(gate).mul_(grad)
