"""Where offloaded bytes wait."""

import collections
import tempfile
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor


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


class ScratchStore:
    """A file with no name, so the system removes it however the process ends."""

    def __init__(self, folder: str | Path | None) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115  (closed with this object)
        weakref.finalize(self, self._file.close)
        self._taken: weakref.WeakValueDictionary[int, _Extent] = weakref.WeakValueDictionary()

    def put(self, raw: Tensor) -> _Extent:
        extent = _Extent(self._first_gap(len(raw)), len(raw))
        self._taken[extent.start] = extent
        self._file.seek(extent.start)
        self._file.write(raw.numpy().data)
        return extent

    def _first_gap(self, size: int) -> int:
        end = 0
        for start, extent in sorted(self._taken.items()):
            if start - end >= size:
                break
            end = start + extent.size
        return end

    def get(self, ticket: _Extent) -> Fetch:
        raw = torch.empty(ticket.size, dtype=torch.uint8, device="cpu")
        self._file.seek(ticket.start)
        if self._file.readinto(raw.numpy().data) != ticket.size:
            raise OSError("The scratch file of offloaded activations was cut short.")
        return Fetch(raw)


class HostStore:
    """Pinned host memory, with at most `in_flight` outgoing copies behind the computation."""

    def __init__(self, device: torch.device, in_flight: int, use_stream: bool) -> None:
        self._device, self._in_flight = device, in_flight
        self._stream = torch.cuda.Stream(device) if use_stream and device.type == "cuda" else None
        self._leaving: collections.deque[tuple[torch.cuda.Event, Tensor]] = collections.deque()

    def put(self, raw: Tensor) -> Tensor:
        host = torch.empty(len(raw), dtype=torch.uint8, device="cpu", pin_memory=raw.is_cuda)
        if (copied := copy_beside(host, raw, self._stream)) is not None:
            self._leaving.append((copied, raw))
            self._let_go(keep=self._in_flight)
        return host

    def get(self, ticket: Tensor) -> Fetch:
        self._let_go(keep=0)
        raw = torch.empty(len(ticket), dtype=torch.uint8, device=self._device)
        arrived = copy_beside(raw, ticket, self._stream)
        if self._stream is not None:
            raw.record_stream(self._stream)  # Backward may drop it unread while the copy still runs.
        return Fetch(raw, arrived)

    def _let_go(self, keep: int) -> None:
        """A source may be reused only by work that is ordered after its copy."""
        while len(self._leaving) > keep:
            torch.cuda.current_stream(self._device).wait_event(self._leaving[0][0])
            self._leaving.popleft()


class TracedStore:
    """For fake tensors: it keeps a size, and holds the last few as a GPU does while they are copied."""

    def __init__(self, in_flight: int) -> None:
        self._leaving: collections.deque[Tensor] = collections.deque(maxlen=in_flight)

    def put(self, raw: Tensor) -> int:
        self._leaving.append(raw)
        return len(raw)

    def get(self, ticket: int) -> Fetch:
        self._leaving.clear()
        return Fetch(torch.empty(ticket, dtype=torch.uint8))


def copy_beside(target: Tensor, source: Tensor, stream: torch.cuda.Stream | None) -> torch.cuda.Event | None:
    """Copy on `stream`, after the work queued so far, and return the event that marks the copy's end."""
    if stream is None:
        target.copy_(source)
        return None
    stream.wait_stream(torch.cuda.current_stream(stream.device))
    with torch.cuda.stream(stream):
        target.copy_(source, non_blocking=True)
    return stream.record_event()
