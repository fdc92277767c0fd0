"""When one process fails or is killed, all end at once and with its cause.

The processes form a ring. In each, a thread waits for the previous rank to report how it ended, and a closed
connection means that it died. There is no timeout, so a process that is merely slow is never given up.
"""

import contextlib
import datetime
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, NoReturn

import torch
import torch.distributed as dist

from ft_distributed.processes import join, side_group

LAUNCHER_PID, CAUSE_FOLDER = "FT_LAUNCHER_PID", "FT_CAUSE_FOLDER"
_MESSAGE_BYTES = 2**16
_GRACE = datetime.timedelta(seconds=5)


class Cause(NamedTuple):
    status: int
    message: str
    dead_rank: int | None = None


_SUCCESS = Cause(0, "")


@contextlib.contextmanager
def reporting(exit_status: Callable[[BaseException], int | None] = lambda _: None) -> Iterator[None]:
    """Join the process group, run the body, and leave. On any failure every process exits, and rank 0 says why.

    `exit_status` gives a status for the errors whose message needs no traceback.
    """
    if LAUNCHER_PID in os.environ:
        threading.Thread(target=_follow_launcher, daemon=True).start()
    join()
    ring = _Ring()
    try:
        yield
        dist.barrier(side_group("objects"))
    except BaseException as error:
        status = exit_status(error)
        if status is None and _is_lost_connection(error):
            time.sleep(_GRACE.total_seconds())  # The real cause is on its way round the ring.
        details = "".join(traceback.format_exception(error))[-_MESSAGE_BYTES // 8 :]
        ring.end(Cause(status or 1, str(error) if status else f"Rank {ring.rank} failed:\n{details}"))
    ring.close()
    dist.destroy_process_group()
    side_group.cache_clear()


def _is_lost_connection(error: BaseException) -> bool:
    return isinstance(error, dist.DistError) or any(word in str(error).lower() for word in ("gloo", "nccl"))


def _follow_launcher() -> None:
    """torchrun gives each process a session of its own, which would outlive a killed launcher."""
    while os.getppid() == int(os.environ[LAUNCHER_PID]):
        time.sleep(0.2)
    os._exit(1)


class _Ring:
    def __init__(self) -> None:
        self.rank, self._size = dist.get_rank(), dist.get_world_size()
        self._group = side_group("watchdog")
        self._ending = threading.Lock()
        self._listener = threading.Thread(target=self._listen, daemon=True)
        if self._size > 1:
            self._listener.start()

    def _listen(self) -> None:
        before = (self.rank - 1) % self._size
        message = torch.empty(_MESSAGE_BYTES, dtype=torch.uint8)
        try:
            dist.recv(message, before, self._group)
            cause = Cause(*json.loads(bytes(message.tolist())))
        except RuntimeError:
            cause = Cause(1, f"Rank {before} was killed, ran out of memory or lost its connection.", before)
        if cause.status:
            self.end(cause)

    def _pass_on(self, cause: Cause) -> None:
        if self._size > 1:
            text = json.dumps(cause._replace(message=cause.message[: _MESSAGE_BYTES // 7]))
            message = torch.frombuffer(bytearray(text.encode().ljust(_MESSAGE_BYTES)), dtype=torch.uint8)
            with contextlib.suppress(RuntimeError):  # The next one may be gone already.
                self._group.send([message], (self.rank + 1) % self._size, 0).wait(_GRACE / 5)

    def close(self) -> None:
        self._pass_on(_SUCCESS)
        if self._size > 1:
            self._listener.join()

    def end(self, cause: Cause) -> NoReturn:
        self._ending.acquire()  # Never released: the first cause is the one that counts.
        try:
            if CAUSE_FOLDER in os.environ:
                Path(os.environ[CAUSE_FOLDER], f"{self.rank}.json").write_text(json.dumps(cause))
            elif self.rank == (1 if cause.dead_rank == 0 else 0):
                printable = "".join(
                    c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in cause.message
                )
                print(f"Error: {printable}", file=sys.stderr, flush=True)
        finally:
            self._pass_on(cause)
            # The main thread may be stuck in a collective, from which no exception can bring it back.
            os._exit(cause.status)
