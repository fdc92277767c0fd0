"""What a run minimises."""

import functools
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

import ft_memory
from ft_recipes.batches import MicroBatch


class Objective(Protocol):
    def __call__(self, model: nn.Module, batch: MicroBatch) -> Tensor:
        """The loss summed over the batch's targets. Only the loop knows what to divide it by."""


@dataclass(frozen=True)
class NextToken:
    """Cross-entropy of the target tokens."""

    device: torch.device
    compile: bool

    def __call__(self, model: nn.Module, batch: MicroBatch) -> Tensor:
        loss = functools.partial(ft_memory.linear_cross_entropy, targets=batch.targets, compile=self.compile)
        return model(batch.ids.to(self.device), batch.lengths, loss)
