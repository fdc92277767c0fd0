"""The output head and cross-entropy as one step, which never holds all logits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ft_memory import tiled
from ft_memory.compiling import compiled

# Each chunk reads the whole head twice, so fewer rows than this leave the matmuls waiting for memory.
_CPU_CHUNK_TOKENS = 160
_ACCELERATOR_CHUNK_TOKENS = 1024


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    ignore_index: int = -100,
    chunk_tokens: int | None = None,
    compile: bool = False,
) -> Tensor:
    """The summed cross-entropy of `hidden @ weight.T` against `targets`, in fp32.

    `targets` has one entry per hidden state and is already shifted. Ignored positions cost nothing, and
    logits exist for `chunk_tokens` positions at a time. Leave `targets` on the CPU to spare a GPU the wait.
    """
    if hidden.shape[:-1] != targets.shape:
        raise ValueError(f"hidden is {tuple(hidden.shape)}, so targets must be {tuple(hidden.shape[:-1])}.")
    if chunk_tokens is None:
        chunk_tokens = _CPU_CHUNK_TOKENS if hidden.is_cpu else _ACCELERATOR_CHUNK_TOKENS
    if chunk_tokens < 1:
        raise ValueError(f"chunk_tokens must be at least 1, not {chunk_tokens}.")
    targets = targets.flatten()
    rows = (targets != ignore_index).nonzero().flatten()
    selected = hidden.reshape(-1, hidden.shape[-1]).index_select(0, rows.to(hidden.device))
    body = compiled(_loss_and_gradient) if compile else _loss_and_gradient
    if not torch.is_grad_enabled():
        weight = weight.detach()
    with torch.autocast(hidden.device.type, enabled=False):
        return _Fused.apply(selected, weight, targets[rows].to(hidden.device, torch.long), chunk_tokens, body)


def _loss_and_gradient(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the summed loss and overwrite the logits with their gradient."""
    wide = logits.float()
    wide.sub_(wide.amax(1, keepdim=True))
    chosen = wide.gather(1, targets)
    total = wide.exp_().sum(1, keepdim=True)
    wide.div_(total).scatter_add_(1, targets, torch.full_like(chosen, -1))
    if wide is not logits:
        logits.copy_(wide)
    return (total.log() - chosen).sum()


class _Fused(torch.autograd.Function):
    """Takes the gradients in the forward, while each chunk's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        chunk_tokens: int,
        body: Callable[..., Tensor],
    ) -> Tensor:
        wants_hidden, wants_weight = ctx.needs_input_grad[:2]
        tokens = len(hidden)
        loss = hidden.new_zeros((), dtype=torch.float32)
        grad_hidden = torch.empty_like(hidden) if wants_hidden else None
        grad_weight = (
            (weight.new_empty if tokens else weight.new_zeros)(weight.shape) if wants_weight else None
        )
        # Equal chunks: a short last one would pay for reading the head and do little with it.
        chunks = max(1, -(tokens // -chunk_tokens))
        size = max(1, -(tokens // -chunks))
        buffer = hidden.new_empty(size, len(weight))
        for start in range(0, tokens, size):
            chunk = hidden[start : start + size]
            logits = tiled.project(chunk, weight, out=buffer[: len(chunk)])
            # Detached copies carry no trace of being slices, which would each get a graph of their own.
            loss += body(logits.detach(), targets[start : start + size, None].clone())
            if grad_hidden is not None:
                grad_hidden[start : start + size] = tiled.input_gradient(logits, weight)
            if grad_weight is not None:
                tiled.weight_gradient(logits, chunk, grad_weight, add=start > 0)
        ctx.gradients = grad_hidden, grad_weight
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.gradients is None:
            raise RuntimeError(
                "linear_cross_entropy hands over its gradients, so backward can run only once."
            )
        gradients, ctx.gradients = ctx.gradients, None
        return (
            *(None if gradient is None else gradient.mul_(grad) for gradient in gradients),
            None,
            None,
            None,
        )
