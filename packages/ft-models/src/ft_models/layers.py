"""RMSNorm and the gated activations, each saving only its inputs for backward."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

ACTIVATIONS = ("silu", "gelu_pytorch_tanh")
Norm = Callable[[Tensor], Tensor]
_SPARE_ELEMENTS = 128


def unchanged(hidden: Tensor) -> Tensor:
    return hidden


class RMSNorm(nn.Module):
    """Computes in fp32 and returns the input's dtype, whatever the weight is stored in."""

    def __init__(self, size: int, eps: float, dtype: torch.dtype, offset: float = 0.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((size,), 1 - offset, dtype=dtype))
        self.eps, self.offset = eps, offset or None

    def forward(self, hidden: Tensor) -> Tensor:
        if self.offset is not None:  # Added in fp32: next to one, bf16 has steps of 1%.
            return _RMSNorm.apply(hidden, self.weight.float() + self.offset, self.eps)
        if hidden.is_cuda:  # Only there does torch have a fused kernel.
            return F.rms_norm(hidden, self.weight.shape, self.weight.to(hidden.dtype), self.eps)
        return _RMSNorm.apply(hidden, self.weight, self.eps)


def _fresh(result: Tensor) -> Tensor:
    """torch 2.11 compiles a zero gradient for a function's result that was changed in place. The copy is fused away."""
    return result.clone() if torch.compiler.is_compiling() else result


def _scaled(hidden: Tensor, factors: Tensor) -> Tensor:
    """The product is soon freed, and glibc puts a tensor of its size only into a slightly larger hole."""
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
        return _fresh(_scaled(wide, inverse_rms).mul_(weight.float()).to(hidden.dtype))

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


def gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    if activation != "silu":
        return _GeGLU.apply(gate, up)
    # An autograd function costs more than one token's arithmetic.
    return _SwiGLU.apply(gate, up) if torch.is_grad_enabled() else F.silu(gate).mul_(up)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return _fresh(F.silu(gate).mul_(up))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(grad, gate).mul_(up), F.silu(gate).mul_(grad)


class _GeGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return _fresh(F.gelu(gate, approximate="tanh").mul_(up))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        grad_gate = torch.ops.aten.gelu_backward(grad, gate, approximate="tanh").mul_(up)
        return grad_gate, F.gelu(gate, approximate="tanh").mul_(grad)


def head_from(table: Tensor, bias: nn.Parameter | None = None) -> nn.Linear:
    """A head whose weight is a copy of the embedding's `table`."""
    head = nn.Linear(table.shape[1], len(table), bias=False, device="meta")
    head.weight = nn.Parameter(table.detach().clone(), table.requires_grad)
    head.register_parameter("bias", bias)
    return head
