"""All that graphs ask of CUDA: recording, and timing a pass. It has never run on a GPU."""

import contextlib
import gc
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

T = TypeVar("T")


class Recorder:
    """Records graphs that share their working memory. A replay may overwrite what any other has left there."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self.forget()

    def forget(self) -> None:
        """Let go of the memory, which is freed once the graphs so far are dropped too."""
        self._pool = torch.cuda.graph_pool_handle()
        # Also those that are replaced: with a graph, some versions of torch free cuBLAS's memory, which all use.
        self._graphs: list[torch.cuda.CUDAGraph] = []

    @contextlib.contextmanager
    def preparing(self) -> Iterator[None]:
        """Works on the stream that is recorded, so that what libraries set up for a stream is there by then."""
        self._settle()
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                yield
        finally:
            self._settle()

    def _settle(self) -> None:
        torch.cuda.synchronize(self._device)
        torch.cuda.empty_cache()  # What is cached for one stream does not serve another.

    def record(self, work: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """A function that does `work` again, and the result of `work`, whose tensors each replay writes."""
        graph = torch.cuda.CUDAGraph()
        # "thread_local", as another thread may be copying a checkpoint off the device.
        capture = torch.cuda.graph(
            graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"
        )
        try:
            with _without_collection(), capture:
                result = work()
        except RuntimeError:
            self._mend()
            raise
        self._graphs.append(graph)
        return graph.replay, result

    def _mend(self) -> None:
        """If CUDA spoils a capture, torch leaves its allocator and its generator as if that still went on."""
        index = self._stream.device.index
        with contextlib.suppress(RuntimeError):  # After an error in Python, it has already ended.
            torch._C._cuda_endAllocateToPool(index, self._pool)
        generator = torch.cuda.default_generators[index]
        generator.graphsafe_set_state(generator.clone_state())

    def timed(self, work: Callable[[], T]) -> tuple[float, T]:
        torch.cuda.synchronize(self._device)
        started = time.perf_counter()
        result = work()
        torch.cuda.synchronize(self._device)
        return time.perf_counter() - started, result


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Pause garbage collection: freeing an old graph or kernel during a recording spoils it."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()
