from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

import ft_memory
from ft_recipes import MicroBatch, Objective, Setup


class RowMean(Objective):
    """The mean over rows of each row's mean loss."""

    def __call__(self, model: nn.Module, batch: MicroBatch) -> Tensor:
        def loss(hidden: Tensor, head: Tensor | None, **options: Any) -> Tensor:
            rows = ft_memory.linear_log_probs(hidden, head, batch.targets, **options).split(batch.lengths)
            counts = [max(1, int((targets != -100).sum())) for targets in batch.targets.split(batch.lengths)]
            return -torch.stack([row.sum() / count for row, count in zip(rows, counts, strict=True)]).sum()

        # A sum: the run divides it by `count`, taken over all micro-batches and processes.
        return batch.through(model, loss)

    def count(self, examples: Sequence[Any]) -> int:
        return len(examples)


def row_mean(setup: Setup) -> Objective:
    return RowMean()
