"""Gradient norms and clipping, on the part of each gradient that this process holds."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ft_memory.fake_tensors import loop_rounds

_CPU_CHUNK = 2**18


def local(tensor: Tensor) -> Tensor:
    """This process's part of a sharded tensor, found without importing torch.distributed."""
    return getattr(tensor, "_local_tensor", tensor).detach()


def await_gradient(parameter: Tensor) -> None:
    """Call it in a gradient hook. With CPU offload, torch 2.11's FSDP runs hooks before its copy has ended."""
    if parameter.grad is not None and torch.cuda.is_initialized() and local(parameter.grad).is_cpu:
        torch.cuda.current_stream().synchronize()


def _gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [local(parameter.grad) for parameter in parameters if parameter.grad is not None]


def squared_gradient_norm(parameters: Iterable[Tensor]) -> Tensor:
    """The sum of the gradients' squares, in fp32. Of sharded parameters, this process's share of it."""
    gradients = _gradients(parameters)
    if not gradients:
        return torch.zeros(())
    if gradients[0].is_cpu:
        # In chunks: one long fp32 sum loses digits on a CPU, and would widen a whole gradient first.
        flat = [gradient.reshape(-1) for gradient in gradients]
        chunks = [
            g[start : start + _CPU_CHUNK]
            for g in flat
            for start in loop_rounds(range(0, len(g) or 1, _CPU_CHUNK), g)
        ]
        return torch.stack([chunk.float().square().sum() for chunk in chunks]).sum()
    return torch.stack(torch._foreach_norm(gradients, 2, dtype=torch.float32)).square().sum()


def scale_gradients(parameters: Iterable[Tensor], factor: float) -> None:
    if gradients := _gradients(parameters):
        torch._foreach_mul_(gradients, factor)


def clip_gradients(parameters: Iterable[Tensor], norm: Tensor, max_norm: float) -> None:
    """Scale gradients whose overall norm is `norm` down to `max_norm`."""
    if gradients := _gradients(parameters):
        factor = (max_norm / (norm + 1e-6)).clamp(max=1)
        torch._foreach_mul_(gradients, factor.to(gradients[0].device))
