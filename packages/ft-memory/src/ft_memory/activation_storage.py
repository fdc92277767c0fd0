"""Where offloaded activations are kept until backward needs them."""

import collections
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ft_memory.pinning import aligned

# A power of two, which torch's allocator of pinned memory does not round up.
_SLAB_BYTES = 2**26


class Fetch(NamedTuple):
    """Bytes on their way back to the device."""

    raw: Tensor
    arrived: torch.cuda.Event | None = None

    def result(self) -> Tensor:
        if self.arrived is not None:
            torch.cuda.current_stream(self.raw.device).wait_event(self.arrived)
        return self.raw


class Store(Protocol):
    """Keeps a tensor of bytes for as long as the ticket that `put` returned lives."""

    def put(self, raw: Tensor) -> Any: ...

    def get(self, ticket: Any) -> Fetch: ...


@dataclass(eq=False)
class _Extent:
    start: int
    size: int


class _Space:
    """A first-fit allocator of byte ranges (extents). A range is free again once its object is dropped."""

    def __init__(self) -> None:
        self._taken: weakref.WeakValueDictionary[int, _Extent] = weakref.WeakValueDictionary()
        self._count = self._end = 0

    def take(self, size: int) -> _Extent:
        # A forward pass only takes, so the search is needed only after something has been given back.
        start, is_last = self._end, True
        if len(self._taken) != self._count:
            start = 0
            for other_start, other in sorted(self._taken.items()):
                if other_start - start >= size:
                    is_last = False
                    break
                start = aligned(other_start + other.size)
        self._taken[start] = extent = _Extent(start, size)
        self._count, self._end = len(self._taken) if is_last else -1, aligned(start + size)
        return extent


class ScratchStore:
    """Keeps bytes in an unnamed file, which the system removes however the process ends."""

    def __init__(self, folder: str | Path | None) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115  (closed with this object)
        weakref.finalize(self, self._file.close)
        self._space = _Space()

    def put(self, raw: Tensor) -> _Extent:
        extent = self._space.take(len(raw))
        self._file.seek(extent.start)
        self._file.write(raw.numpy().data)
        return extent

    def get(self, ticket: _Extent) -> Fetch:
        raw = torch.empty(ticket.size, dtype=torch.uint8, device="cpu")
        self._file.seek(ticket.start)
        if self._file.readinto(raw.numpy().data) != ticket.size:
            raise OSError("The scratch file of offloaded activations was cut short.")
        return Fetch(raw)


class HostStore:
    """Slabs of pinned host memory, with at most `in_flight` outgoing copies behind the computation.

    All copies run in order on one stream, so a place may be given out again while a copy from it still waits.
    """

    def __init__(self, device: torch.device, in_flight: int, use_stream: bool) -> None:
        self._device, self._in_flight = device, in_flight
        self._stream = torch.cuda.Stream(device) if use_stream and device.type == "cuda" else None
        self._leaving: collections.deque[tuple[torch.cuda.Event, Tensor]] = collections.deque()
        self._space = _Space()
        self._slabs: list[Tensor] = []

    def put(self, raw: Tensor) -> _Extent:
        extent, copied = self._space.take(len(raw)), None
        while len(self._slabs) * _SLAB_BYTES < extent.start + extent.size:
            self._slabs.append(
                torch.empty(_SLAB_BYTES, dtype=torch.uint8, device="cpu", pin_memory=raw.is_cuda)
            )
        for on_host, on_device in self._pieces(extent, raw):
            copied = copy_async(on_host, on_device, self._stream)
        if copied is not None:
            self._leaving.append((copied, raw))
            self._let_go(keep=self._in_flight)
        return extent

    def get(self, ticket: _Extent) -> Fetch:
        self._let_go(keep=0)
        raw, arrived = torch.empty(ticket.size, dtype=torch.uint8, device=self._device), None
        for on_host, on_device in self._pieces(ticket, raw):
            arrived = copy_async(on_device, on_host, self._stream)
        if self._stream is not None:
            raw.record_stream(self._stream)  # Backward may drop it unread while the copy still runs.
        return Fetch(raw, arrived)

    def _pieces(self, extent: _Extent, raw: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """An extent runs on from one slab into the next, so that no slab's end is wasted."""
        done = 0
        while done < extent.size:
            slab, start = divmod(extent.start + done, _SLAB_BYTES)
            piece = self._slabs[slab][start : start + extent.size - done]
            yield piece, raw[done : done + len(piece)]
            done += len(piece)

    def _let_go(self, keep: int) -> None:
        """Drop the sources of all but the last `keep` copies. Later work waits for a copy before reusing its source."""
        while len(self._leaving) > keep:
            torch.cuda.current_stream(self._device).wait_event(self._leaving[0][0])
            self._leaving.popleft()


class TracedStore:
    """The store of memory traces. It keeps only sizes, and holds the last few tensors as a GPU does to copy them."""

    def __init__(self, in_flight: int) -> None:
        self._leaving: collections.deque[Tensor] = collections.deque(maxlen=in_flight)

    def put(self, raw: Tensor) -> int:
        self._leaving.append(raw)
        return len(raw)

    def get(self, ticket: int) -> Fetch:
        self._leaving.clear()
        return Fetch(torch.empty(ticket, dtype=torch.uint8))


def copy_async(target: Tensor, source: Tensor, stream: torch.cuda.Stream | None) -> torch.cuda.Event | None:
    """Copy on `stream`, after the work queued so far, and return the event that marks the copy's end."""
    if stream is None:
        target.copy_(source)
        return None
    stream.wait_stream(torch.cuda.current_stream(stream.device))
    with torch.cuda.stream(stream):
        target.copy_(source, non_blocking=True)
    return stream.record_event()
