"""The one thread that steps all engines, and the jobs that the event loop hands it."""

import asyncio
import contextlib
import functools
import logging
import queue
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import NamedTuple

from ft_models import Engine, Generation, Request
from ft_recipes.serving.errors import ApiError

logger = logging.getLogger(__name__)

MOST_UNFINISHED = 512
"""The answers that may run or wait, over all models."""
# On Windows, Ctrl-C does not end a wait that has no limit.
_IDLE_SECONDS = 0.25


class Progress(NamedTuple):
    """An answer as it was between two steps. The generation's lists only grow, so their start is safe to read."""

    generation: Generation
    text: str
    tokens: int
    finish_reason: str | None


class Job:
    """One request's answers. The worker's thread writes them, and the event loop reads them."""

    def __init__(self, streams: bool) -> None:
        self._streams, self._loop, self._changed = streams, asyncio.get_running_loop(), asyncio.Event()
        self._latest: dict[int, Progress] = {}
        self._error: ApiError | None = None

    def report(self, index: int, generation: Generation) -> None:
        if generation.error:
            self.fail(ApiError(str(generation.error), status=500))
        elif self._streams or generation.finish_reason:
            self._latest[index] = Progress(
                generation, generation.text, len(generation.ids), generation.finish_reason
            )
            self._loop.call_soon_threadsafe(self._changed.set)

    def fail(self, error: ApiError) -> None:
        self._error = error
        self._loop.call_soon_threadsafe(self._changed.set)

    async def changes(self, count: int) -> AsyncIterator[tuple[int, Progress]]:
        """Until so many answers have ended. A slow reader gets larger pieces, so nothing piles up for it."""
        seen: dict[int, Progress] = {}
        while count:
            await self._changed.wait()
            self._changed.clear()
            if self._error:
                raise self._error
            for index, progress in self._latest.copy().items():
                if seen.get(index) is not progress:
                    seen[index] = progress
                    count -= progress.finish_reason is not None
                    yield index, progress


class Worker:
    """One thread does all the steps, since an engine is not thread-safe and the kernels' switch is the process's."""

    def __init__(self, engines: Sequence[Engine]) -> None:
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._stopped = False
        # Only the event loop changes the first, and only the worker's thread the second.
        self._open: dict[Job, int] = {}
        self._running: dict[Engine, dict[Generation, tuple[Job, int]]] = {engine: {} for engine in engines}

    @contextlib.contextmanager
    def job(self, answers: int, *, streams: bool) -> Iterator[Job]:
        """Holds places in the queue. Leaving cancels whatever has not ended."""
        if sum(self._open.values()) + answers > MOST_UNFINISHED:
            raise ApiError(
                f"The queue is full: {MOST_UNFINISHED} answers may run or wait. Try again later.",
                status=429,
                code="rate_limit_exceeded",
            )
        job = Job(streams)
        self._open[job] = answers
        try:
            if self._stopped:
                raise _stopping()
            yield job
        finally:
            del self._open[job]
            self._inbox.put(functools.partial(self._cancel, job))

    def start(self, job: Job, engine: Engine, requests: Sequence[Request]) -> None:
        """The requests must have been checked."""

        def add() -> None:
            for index, request in enumerate(requests):
                self._running[engine][engine.add(request)] = job, index

        self._inbox.put(add)

    def stop(self) -> None:
        """From any thread. `run` returns after its step."""
        self._stopped = True
        self._inbox.put(lambda: None)

    def run(self) -> None:
        try:
            while not self._stopped:
                self._read_inbox()
                for engine, running in self._running.items():
                    if running:
                        self._step(engine)
        finally:
            self._stopped = True
            for job in self._open.copy():
                job.fail(_stopping())

    def _read_inbox(self) -> None:
        with contextlib.suppress(queue.Empty):
            if not any(self._running.values()):
                self._inbox.get(timeout=_IDLE_SECONDS)()
            while True:
                self._inbox.get_nowait()()

    def _step(self, engine: Engine) -> None:
        running = self._running[engine]
        try:
            advanced = engine.step()
        except Exception as error:  # As when memory runs out. Later requests may well succeed.
            logger.warning("A step failed, and the model's requests with it: %s", error)
            for job in {job for job, _ in running.values()}:
                self._cancel(job)
                job.fail(ApiError(f"The model failed: {error}", status=500))
            return
        for generation in advanced:
            job, index = running.pop(generation) if generation.finish_reason else running[generation]
            job.report(index, generation)

    def _cancel(self, job: Job) -> None:
        for engine, running in self._running.items():
            for generation in [each for each, (owner, _) in running.items() if owner is job]:
                engine.cancel(generation)
                del running[generation]


def _stopping() -> ApiError:
    return ApiError("The server is stopping.", status=503)
