"""The formats that a linear layer's weight is stored in.

Operators take only tensors, so a stored weight is passed as the list of its format's parts.
"""

import enum
from collections.abc import Sequence

from torch import Tensor


class Format(enum.Enum):
    """Each value names the parts, in order. No two formats may have equally many."""

    PLAIN = ("weight",)
    INT4 = ("codes", "scales")
    NF4 = ("codes", "block_codes", "row_scales")


_BY_COUNT = {len(format.value): format for format in Format}


def format_of(stored: Sequence[Tensor]) -> Format:
    return _BY_COUNT[len(stored)]
