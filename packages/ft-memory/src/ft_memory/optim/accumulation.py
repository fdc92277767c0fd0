"""Adding up bf16 gradients over many backward passes."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ft_memory.optim.gradients import await_gradient, local
from ft_memory.optim.rounding import chunk_elements, round_into


@contextlib.contextmanager
def accumulate_without_bias(parameters: Iterable[Tensor], draw: str) -> Iterator[None]:
    """Wrap a `backward()` so that it adds to bf16 gradients with stochastic rounding, in no extra memory.

    Rounded to nearest, a sum of hundreds of passes stops taking in new ones. `draw` must differ from call
    to call. Enter it before `step_in_backward`: a parameter that a hook already watches is left alone.
    """
    sums = {
        parameter: (index, parameter.grad)
        for index, parameter in enumerate(parameters)
        if parameter.grad is not None
        and parameter.grad.dtype == torch.bfloat16
        and not parameter._post_accumulate_grad_hooks
    }

    def add(parameter: Tensor) -> None:
        assert parameter.grad is not None
        await_gradient(parameter)
        index, total = sums.pop(parameter)
        size = chunk_elements(local(total).device)
        parts = zip(
            local(total).view(-1).split(size), local(parameter.grad).reshape(-1).split(size), strict=True
        )
        for part, addition in parts:
            # CUDA's NaN has every bit set, so the rounding would carry it over to zero and hide an overflow.
            wide = part.float().add_(addition).nan_to_num_(torch.inf, torch.inf, -torch.inf)
            round_into(part, wide, f"{draw} {index}", 0)
        parameter.grad = total

    hooks = [parameter.register_post_accumulate_grad_hook(add) for parameter in sums]
    for parameter in sums:
        parameter.grad = None
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
        for parameter, (_, total) in sums.items():
            parameter.grad = total
