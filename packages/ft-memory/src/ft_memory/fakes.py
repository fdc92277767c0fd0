"""What the techniques need to know about the fake tensors that memory is traced on."""

from collections.abc import Sequence
from typing import TypeVar

from torch import Tensor
from torch._subclasses import FakeTensor

T = TypeVar("T")


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def few(rounds: Sequence[T], tensor: Tensor) -> Sequence[T]:
    """All `rounds` of a loop over `tensor`. In a trace two of them, as later ones need no more memory."""
    return rounds[:2] if is_fake(tensor) else rounds
