"""Untying a head from the embedding."""

from torch import Tensor, nn


def head_from(table: Tensor, bias: nn.Parameter | None = None) -> nn.Linear:
    """A head whose weight is a copy of the embedding's `table`."""
    head = nn.Linear(table.shape[1], len(table), bias=False, device="meta")
    head.weight = nn.Parameter(table.detach().clone(), table.requires_grad)
    head.register_parameter("bias", bias)
    return head
