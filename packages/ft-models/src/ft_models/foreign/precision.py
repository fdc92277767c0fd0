"""Letting any layer take activations of another dtype than its weights are stored in."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

# These refuse operands of different dtypes. Elementwise operations widen by themselves.
_STRICT = frozenset(
    {
        *("linear", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "einsum", "_grouped_mm"),
        *("conv1d", "conv2d", "conv3d", "layer_norm", "group_norm", "rms_norm"),
    }
)


def widen_where_needed(network: nn.Module) -> None:
    """Linear layers and embeddings are left out: they are large, and converted a tile at a time elsewhere."""
    for module in network.modules():
        own = list(module.parameters(recurse=False))
        if any(p.numel() > 1 for p in own) and not isinstance(module, nn.Linear | nn.Embedding):
            module.forward = MethodType(_widening_forward, module)  # type: ignore[method-assign]


def _widening_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    values = (*args, *kwargs.values(), *module._parameters.values())
    dtypes = {value.dtype for value in values if isinstance(value, Tensor) and value.is_floating_point()}
    if len(dtypes) < 2:
        return type(module).forward(module, *args, **kwargs)
    with _Widening():
        return type(module).forward(module, *args, **kwargs)


class _Widening(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(function, "__name__", "") in _STRICT:
            return function(*[_wide(value) for value in args], **{k: _wide(v) for k, v in kwargs.items()})
        return function(*args, **kwargs)


def _wide(value: Any) -> Any:
    narrow = isinstance(value, Tensor) and value.dtype in (torch.bfloat16, torch.float16)
    return value.float() if narrow else value
