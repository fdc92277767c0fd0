"""A stand-in optimizer for memory traces. Real ones read their tensors' values, which fake tensors lack."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ft_memory.optim.adamw import LightOptimizer
from ft_memory.optim.gradients import local
from ft_memory.optim.piecewise import piece_elements

# The fp32 weight, gradient and two moments of the piece that is being stepped.
_WORKING_BYTES = 16


class TracedOptimizer(LightOptimizer):
    """Allocates `state_bytes[dtype]` for each element, and room to step one piece."""

    def __init__(self, parameters: Iterable[Tensor], state_bytes: dict[torch.dtype, float]) -> None:
        super().__init__(parameters, {"lr": 0.0})
        for parameter in self.param_groups[0]["params"]:
            held = local(parameter)
            size = round(held.numel() * state_bytes[held.dtype])
            self.state[parameter] = {"bytes": held.new_empty(size, dtype=torch.uint8)}

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        stepped = [local(p) for p in self.param_groups[0]["params"] if p.dtype == torch.bfloat16]
        if stepped:
            elements = min(max(map(Tensor.numel, stepped)), piece_elements(stepped[0]))
            stepped[0].new_empty(elements * _WORKING_BYTES, dtype=torch.uint8)
