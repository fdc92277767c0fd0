"""What the techniques need to know about the fake tensors that memory is traced on."""

from collections.abc import Sequence
from typing import TypeVar

from torch import Tensor
from torch._subclasses import FakeTensor

T = TypeVar("T")


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def loop_rounds(rounds: Sequence[T], tensor: Tensor) -> Sequence[T]:
    """The `rounds` of a loop to run: all, or only two if `tensor` is fake, as later ones need no more memory."""
    return rounds[:2] if is_fake(tensor) else rounds
