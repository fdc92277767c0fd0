"""Variable-length flash attention on CUDA."""

import inspect
from typing import Any

from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

# torch 2.11 takes grouped keys as they are; later versions want to be told.
_GROUPED: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
)


def attend_flash(
    query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, longest: int, window: int, scale: float | None
) -> Tensor:
    # The kernel counts the tokens before the query, and -1 is all of them.
    reach = (window - 1 if window < longest else -1), 0
    output = varlen_attn(
        query, key, value, offsets, offsets, longest, longest, scale=scale, window_size=reach, **_GROUPED
    )
    assert isinstance(output, Tensor)
    return output
