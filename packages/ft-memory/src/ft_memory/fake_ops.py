"""Running operators on fake tensors quickly. torch's own mode takes several times as long for each."""

import functools
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import (
    FakeTensor,
    FakeTensorMode,
    in_kernel_invocation_manager,
    unset_fake_temporarily,
)

_CPU = torch.device("cpu")
# For each call that has been seen, the shape, strides and dtype of its results.
_results: dict[Hashable, list[tuple[torch.Size, tuple[int, ...], torch.dtype]]] = {}


def run_fake(mode: FakeTensorMode, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an operator on fake tensors. Token ids, and results of them alone, stay real so that code can branch."""
    tensors = [t for a in args for t in (a if isinstance(a, list | tuple) else (a,)) if isinstance(t, Tensor)]
    if _is_indexing(function, tensors, kwargs):
        with unset_fake_temporarily():
            return function(*args, **kwargs)
    kind = _kind(function) if tensors and type(tensors[0]) is FakeTensor else None
    if kind == "in place":
        return args[0]
    if kind == "new storage":  # torch's mode would keep the storage alive in its cache.
        with in_kernel_invocation_manager(mode):
            function(*args, **kwargs)
        return args[0]
    if kind == "view":
        with in_kernel_invocation_manager(mode):
            view = function(*args, **kwargs)
        return FakeTensor(mode, view, tensors[0].device)
    if kind != "new" or ("device" in kwargs and kwargs["device"] != _CPU):
        return function(*args, **kwargs)
    key = function, _signature(args), _signature(tuple(kwargs.items()))
    if key not in _results:
        result = function(*args, **kwargs)
        parts = result if isinstance(result, tuple) else (result,)
        # Some operators return parts of their inputs without saying so.
        given = {tensor.untyped_storage()._cdata for tensor in tensors}
        if all(
            type(p) is FakeTensor and p.fake_device == _CPU and p.untyped_storage()._cdata not in given
            for p in parts
        ):
            _results[key] = [(part.shape, part.stride(), part.dtype) for part in parts]
        return result
    with in_kernel_invocation_manager(mode):
        blanks = [
            torch.empty_strided(*layout, dtype=dtype, device="meta") for *layout, dtype in _results[key]
        ]
    parts = tuple(FakeTensor(mode, blank, _CPU) for blank in blanks)
    return parts if len(function._schema.returns) > 1 else parts[0]


def _is_indexing(function: Any, tensors: list[Tensor], kwargs: dict[str, Any]) -> bool:
    if tensors:
        return all(type(t) is Tensor and not (t.is_meta or t.is_floating_point()) for t in tensors)
    dtype = kwargs.get("dtype") or torch.int64
    return function.overloadpacket is torch.ops.aten.arange and not dtype.is_floating_point


@functools.cache
def _kind(function: Any) -> str | None:
    schema = function._schema
    if schema.name == "aten::set_":
        return "new storage"
    special = {torch.Tag.inplace_view, torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
    if special.intersection(function.tags) or {str(each.type) for each in schema.returns} != {"Tensor"}:
        return None
    if schema.is_mutable:
        return "in place" if schema.name.endswith("_") else None
    if function.is_view or schema.name == "aten::_unsafe_view":
        return "view"
    return "new"


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else (type(value), value)
