"""Starting the processes with torchrun, and turning their failure into one message."""

import contextlib
import io
import json
import logging
import os
import signal
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch.distributed import DistError

from ft_distributed.processes import TIMEOUT, threads_each
from ft_distributed.watchdog import CAUSE_FOLDER, LAUNCHER_PID, Cause

_RENDEZVOUS = ("master_addr", "master_port", "rdzv_backend", "rdzv_endpoint", "rdzv_id", "rdzv_conf")


class RankFailure(RuntimeError):
    """A launched process failed. `status` is the exit status that its cause calls for."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


def launch(command: Sequence[str], *, device: str = "auto", **options: str) -> None:
    """Run `command` in each process of this machine. `options` are torchrun's, such as `nproc_per_node`.

    Raises ValueError for wrong options, and RankFailure if a process fails.
    """
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.elastic.rendezvous import RendezvousError

    processes = _count_processes(options.get("nproc_per_node"), device)
    flags = _flags(options | {"nproc_per_node": str(processes)})
    with contextlib.redirect_stderr(io.StringIO()) as complaint:
        try:
            arguments = torchrun.parse_args([*flags, "--no-python", command[0]])
        except SystemExit:
            raise ValueError(f"{complaint.getvalue().strip().rpartition('error: ')[2]}.") from None
    arguments.training_script_args = list(command[1:])

    with tempfile.TemporaryDirectory() as folder, _launcher_environment(folder, processes):
        arguments.log_dir = folder
        try:
            torchrun.run(arguments)
        except ChildFailedError as error:
            raise _failure(
                folder, {rank: failed.exitcode for rank, failed in error.failures.items()}
            ) from None
        except SignalException:
            raise _failure(folder, {}) from None
        except (DistError, RendezvousError) as error:
            reason = str(error).partition("\n")[0]
            raise RankFailure(
                f"The machines could not meet: {reason} Check the address and the port."
            ) from None


def _count_processes(asked: str | None, device: str) -> int:
    kind = device.partition(":")[0]
    kinds = [name for name in ("cuda", "xpu") if kind in ("auto", name)]
    gpus = max((torch.get_device_module(name).device_count() for name in kinds), default=0)
    named = {None: gpus or 1, "gpu": gpus, "auto": gpus or threads_each(1), "cpu": threads_each(1)}
    if asked not in named and not (asked and asked.isdecimal() and int(asked) > 0):
        raise ValueError(
            f"--nproc_per_node {asked} is not a number of processes. Give one, or gpu, cpu or auto."
        )
    processes = named[asked] if asked in named else int(str(asked))
    if (gpus or kind in ("cuda", "xpu") or asked == "gpu") and not 0 < processes <= gpus:
        raise ValueError(too_few_gpus(processes or 1, gpus))
    return processes


def too_few_gpus(processes: int, gpus: int) -> str:
    return (
        f"{processes} processes need a GPU each, and this machine has {gpus}. "
        "Lower --nproc_per_node, or set device=cpu."
    )


def _flags(options: dict[str, str]) -> list[str]:
    nodes, rank = options.get("nnodes", "1"), options.get("node_rank", "0")
    if not (nodes.isdecimal() and rank.isdecimal() and int(rank) < int(nodes)):
        raise ValueError(
            f"--nnodes {nodes} --node_rank {rank}: both must be whole numbers, and the rank below the count. "
            "A range is refused, as the number of processes decides the global batch."
        )
    meeting = [name for name in _RENDEZVOUS if name in options]
    if "standalone" in options and (meeting or int(nodes) > 1):
        raise ValueError(f"--standalone would ignore --{(meeting or ['nnodes'])[0]}. Remove one of them.")
    if int(nodes) == 1 and not meeting:
        options = {"local_addr": "127.0.0.1", **options, "standalone": ""}
    return [f"--{name}={value}" if value else f"--{name}" for name, value in options.items()]


@contextlib.contextmanager
def _launcher_environment(folder: str, processes: int) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update({LAUNCHER_PID: str(os.getpid()), CAUSE_FOLDER: folder})
    os.environ.setdefault("OMP_NUM_THREADS", str(threads_each(processes)))
    # After Ctrl-C, torchrun would kill the processes in 30 s, perhaps halfway through their checkpoint.
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(int(TIMEOUT.total_seconds())))
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
        for number, handler in handlers.items():
            signal.signal(number, handler)
        os.environ.clear()
        os.environ.update(before)


def _failure(folder: str, exit_codes: dict[int, int]) -> RankFailure:
    causes = [
        Cause(*json.loads(text)) for path in sorted(Path(folder).glob("*.json")) if (text := path.read_text())
    ]
    cause = next((cause for cause in causes if cause.dead_rank is None), None)
    if cause is not None:
        return RankFailure(cause.message, cause.status)
    # torchrun itself sends SIGTERM to the survivors.
    for rank, code in sorted(exit_codes.items(), key=lambda item: item[1] == -signal.SIGTERM):
        if code < 0 and (not causes or rank == causes[0].dead_rank):
            hint = (
                ", which is often the system's answer to a lack of memory" if code == -signal.SIGKILL else ""
            )
            return RankFailure(f"Rank {rank} was killed by {signal.Signals(-code).name}{hint}.")
    if causes:
        return RankFailure(causes[0].message)
    if not exit_codes:
        return RankFailure("The run was stopped by a signal.")
    rank, code = min(exit_codes.items())
    return RankFailure(f"Rank {rank} ended with status {code}.")
