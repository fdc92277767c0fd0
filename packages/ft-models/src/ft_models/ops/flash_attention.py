"""Variable-length flash attention on CUDA."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

# torch 2.11 takes grouped keys as they are; later versions want to be told.
_GROUPED: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
)


@torch.compiler.assume_constant_result
def runs_on(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    """Whether torch says that the kernel runs here.

    The compute capability cannot tell: builds for Windows lack the kernel, and AMD numbers its cards differently.
    """
    return _ask_torch(device, dtype, head_dim)


@functools.cache
def _ask_torch(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    # With gradients, since some cards have only the forward for large heads.
    with torch.inference_mode(False), torch.enable_grad():
        heads = torch.empty(1, 1, 2, head_dim, device=device, dtype=dtype, requires_grad=True)
        question = torch.backends.cuda.SDPAParams(heads, heads, heads, None, 0.0, True, False)
        return torch.backends.cuda.can_use_flash_attention(question)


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
