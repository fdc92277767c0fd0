"""Stepping each parameter as soon as its gradient is complete, so that gradients never pile up."""

import contextlib
from collections.abc import Collection, Iterator

from torch import Tensor
from torch.optim import Optimizer

from ft_memory.optim.gradients import await_gradient, squared_gradient_norm


def step_only(optimizer: Optimizer, parameters: Collection[Tensor]) -> None:
    """Step these parameters alone."""
    everything = [group["params"] for group in optimizer.param_groups]
    chosen = set(map(id, parameters))
    try:
        for group in optimizer.param_groups:
            group["params"] = [parameter for parameter in group["params"] if id(parameter) in chosen]
        optimizer.step()
    finally:
        for group, members in zip(optimizer.param_groups, everything, strict=True):
            group["params"] = members


@contextlib.contextmanager
def step_in_backward(optimizer: Optimizer) -> Iterator[list[Tensor]]:
    """Wrap a step's last `backward()`, in place of `optimizer.step()` and `zero_grad()`.

    Yields a list that fills with each gradient's squared norm. Gradients that earlier backward passes
    accumulated are included. A tied weight steps once, after all its uses.
    """
    parameters = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
    squares: list[Tensor] = []

    def step(parameter: Tensor) -> None:
        await_gradient(parameter)
        squares.append(squared_gradient_norm([parameter]))
        step_only(optimizer, [parameter])
        parameter.grad = None

    hooks = [parameter.register_post_accumulate_grad_hook(step) for parameter in parameters]
    try:
        yield squares
    finally:
        for hook in hooks:
            hook.remove()
    for parameter in parameters:
        if parameter.grad is not None:  # Used by an earlier pass and not by this one.
            step(parameter)
