"""Keeping fp32 activations in 16 bits until backward needs them."""

import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from ft_memory.blocks import Forward, wrap_forward
from ft_memory.operators import operator

# So many neighbours share a step. An outlier then costs only them their precision.
_GROUP, _LARGEST_CODE = 64, 32767


def save_in_16_bits(blocks: Iterable[nn.Module]) -> None:
    """Keep the fp32 activations that the blocks save as int16, with an error of 1 in 65,000 of their group's largest.

    Forward is unchanged. Apply it first: it gives way to checkpointing and offloading around it. An infinity or NaN
    spoils its group, and a small one may become zero. So set `saved_exactly = True` on a tensor that backward divides
    by, exponentiates or compares with another.
    """
    for block in blocks:
        wrap_forward(block, _compressing)


def _compressing(forward: Forward) -> Forward:
    def compressing(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or torch._C._autograd._top_saved_tensors_default_hooks(False):
            return forward(block, *args, **kwargs)
        with torch.autograd.graph.saved_tensors_hooks(_Compressor().pack, _unpack):
            return forward(block, *args, **kwargs)

    return compressing


class _Compressed:
    """A whole storage, as views of it may be saved several times."""

    def __init__(self, tensor: Tensor, size: int) -> None:
        self.codes, self.steps = _compress(
            tensor.detach().as_strided((size // _GROUP, _GROUP), (_GROUP, 1), 0)
        )
        # Storages are looked up by address, so this keeps a new one from reusing it.
        self.source = StorageWeakRef(tensor.untyped_storage())


class _View(NamedTuple):
    whole: _Compressed
    layout: tuple[Any, ...]


class _Compressor:
    def __init__(self) -> None:
        self._seen: weakref.WeakValueDictionary[tuple[int, int], _Compressed] = weakref.WeakValueDictionary()

    def pack(self, tensor: Tensor) -> Tensor | _View:
        source = tensor if tensor._base is None else tensor._base
        # A tensor with no history is a weight or a table, which is held anyway.
        if tensor.dtype != torch.float32 or source.grad_fn is None or tensor.ndim < 2 or not tensor.numel():
            return tensor.detach()
        storage = tensor.untyped_storage()
        size, key = storage.nbytes() // tensor.itemsize, (storage._cdata, tensor._version)
        # Each token's values must have steps of their own.
        if tensor.stride(0) % _GROUP or size % _GROUP or getattr(tensor, "saved_exactly", False):
            return tensor.detach()
        whole = self._seen.get(key) or self._seen.setdefault(key, _Compressed(tensor, size))
        return _View(whole, (tensor.shape, tensor.stride(), tensor.storage_offset()))


def _unpack(saved: Tensor | _View) -> Tensor:
    if isinstance(saved, Tensor):
        return saved
    return _expand(saved.whole.codes, saved.whole.steps).as_strided(*saved.layout)


def _compressed(groups: Tensor) -> tuple[Tensor, Tensor]:
    steps = groups.abs().amax(1, keepdim=True).clamp_(min=1e-30).div_(_LARGEST_CODE)
    return (groups / steps).round_().to(torch.int16), steps


_compress = operator(
    "compress(Tensor groups) -> (Tensor, Tensor)",
    _compressed,
    lambda groups: (torch.empty_like(groups, dtype=torch.int16), groups.new_empty(len(groups), 1)),
)
_expand = operator(
    "expand(Tensor codes, Tensor steps) -> Tensor",
    lambda codes, steps: codes * steps,
    lambda codes, steps: steps.new_empty(codes.shape),
)
