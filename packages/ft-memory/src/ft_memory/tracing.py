"""Predicting memory: run code on fake tensors, which have shapes but no bytes, and count their storages."""

import collections
import contextlib
import weakref
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from ft_memory.fake_ops import run_fake
from ft_memory.optim.gradients import local

_DEVICE_OF = torch.ops.prim.device.default


@dataclass(eq=False)
class _Allocation:
    size: int = 0
    kind: str | None = None


class MemoryTrace:
    """A record of allocations. Set `phase` to get a separate peak for each part of the work."""

    def __init__(self) -> None:
        self.phase: Any = None
        self._live: dict[int, _Allocation] = {}
        self._changes: list[tuple[Any, _Allocation, int]] = []

    def label(self, kind: str, tensors: Iterable[Tensor] | None = None) -> None:
        """Count these tensors, or all live ones that have no label yet, as `kind` for their whole life."""
        keys = self._live if tensors is None else [local(t).untyped_storage()._cdata for t in tensors]
        for key in keys:
            if (found := self._live.get(key)) and found.size and found.kind is None:
                found.kind = kind

    def peaks(self, unlabelled: str = "activations") -> dict[Any, dict[str, int]]:
        """For each phase, the bytes of each kind at the moment when their sum was highest."""
        now: collections.Counter[str] = collections.Counter()
        peaks: dict[Any, dict[str, int]] = {}
        for phase, allocation, change in self._changes:
            now[allocation.kind or unlabelled] += change
            if phase not in peaks or now.total() > sum(peaks[phase].values()):
                peaks[phase] = dict(now)
        return peaks

    def _see(self, storage: torch.UntypedStorage) -> None:
        key = storage._cdata
        if key not in self._live:
            self._live[key] = _Allocation()
            weakref.finalize(storage, lambda: self._resize(self._live.pop(key), 0))
        self._resize(self._live[key], storage.nbytes())

    def _resize(self, allocation: _Allocation, size: int) -> None:
        if size != allocation.size:
            self._changes.append((self.phase, allocation, size - allocation.size))
            allocation.size = size


class _Watch(TorchDispatchMode):
    def __init__(self, trace: MemoryTrace, fake: FakeTensorMode, opened: Collection[str]) -> None:
        super().__init__()
        self._trace, self._fake, self._opened = trace, fake, opened

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is _DEVICE_OF and isinstance(args[0], FakeTensor):
            return torch.device("meta") if self._fake.in_kernel_invocation else args[0].fake_device
        if any(kind not in (Tensor, FakeTensor) for kind in types):
            return NotImplemented  # A wrapper such as DTensor comes back with its inner tensors.
        if function.name() in self._opened:
            with torch.overrides.enable_reentrant_dispatch(), torch.no_grad(), self:
                return function._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *args, **kwargs or {})
        result = run_fake(self._fake, function, args, kwargs or {})
        for tensor in result if isinstance(result, tuple | list) else (result,):
            if isinstance(tensor, FakeTensor) and tensor.fake_device.type != "meta":
                self._trace._see(tensor.untyped_storage())
        return result


@contextlib.contextmanager
def trace_memory(*, accelerator: bool | str = False, opened: Collection[str] = ()) -> Iterator[MemoryTrace]:
    """Inside, new CPU tensors are fake and are counted. Nothing may read their values.

    Fake CUDA tensors cannot be sharded, so a GPU is simulated: with `accelerator`, a type of device or True for
    CUDA, CPU tensors answer `is_cpu` and `is_cuda` as they would there, and code takes the GPU's path.
    Of an operator, only the results are counted, unless `opened` names it, as in "ft_memory::cross_entropy".
    """
    from unittest import mock

    trace, resize = MemoryTrace(), torch.UntypedStorage.resize_
    on_cuda = accelerator in (True, "cuda")

    def seen_resize(storage: torch.UntypedStorage, size: int) -> Any:
        result = resize(storage, size)
        if storage._cdata in trace._live:
            trace._see(storage)
        return result

    with contextlib.ExitStack() as stack:
        # FSDP frees and refills gathered weights through this method, which is no operator.
        stack.enter_context(mock.patch.object(torch.UntypedStorage, "resize_", seen_resize))
        if accelerator not in (False, "cpu"):
            stack.enter_context(mock.patch.multiple(FakeTensor, is_cpu=False, is_cuda=on_cuda))
        if accelerator == "mps":  # MPS's fused attention has no backward, so torch keeps all scores.
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        if on_cuda:
            stack.enter_context(
                mock.patch.multiple(
                    torch.cuda, is_available=lambda: False, get_device_capability=lambda _: (8, 0)
                )
            )
            stack.enter_context(mock.patch.object(F, "rms_norm", _rms_norm))
        fake = stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False))
        stack.enter_context(_Watch(trace, fake, opened))
        yield trace


def _rms_norm(input: Tensor, shape: Any, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    """Like CUDA's fused kernel, layer norm keeps only its input and a number for each row."""
    return F.layer_norm(input, shape, weight)
