"""The machine that the stages run on: its device, its random models and its child processes."""

import contextlib
import datetime
import os
import platform
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path

from tools.benchmark.harness.runs import ROOT

_LIBRARIES = ("torch", "transformers", "peft", "bitsandbytes", "torchao")
_CASE_SECONDS, _LEAST_SECONDS, _SECONDS_TO_STOP = 180, 30, 10


class Failed(Exception):
    """A case has failed, and the message says why."""


@dataclass(frozen=True)
class Bench:
    rehearses: bool
    weights: Path
    scratch: Path
    log: Path
    deadline: float
    """By `time.monotonic`."""

    @property
    def device(self) -> str:
        return "cpu" if self.rehearses else "cuda"

    @property
    def has_time(self) -> bool:
        return self.deadline - time.monotonic() > _LEAST_SECONDS

    def describe(self) -> str:
        import torch

        if not (self.rehearses or torch.cuda.is_available()):
            raise SystemExit("torch finds no CUDA device. Add --rehearse to try this on the CPU.")
        hardware = (
            "A rehearsal on the CPU, with toy models" if self.rehearses else torch.cuda.get_device_name()
        )
        versions = [
            f"{name} {each.version}" for name in _LIBRARIES for each in [*distributions(name=name)][:1]
        ]
        return (
            f"{hardware}; Python {platform.python_version()}, {', '.join(versions)}; {datetime.date.today()}"
        )

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def run(
        self,
        words: Sequence[str],
        *,
        seconds: float = _CASE_SECONDS,
        variables: Mapping[str, str] | None = None,
        stdout: Path | None = None,
    ) -> None:
        """`python -m WORDS`, whose output goes to the log. Raises Failed."""
        seconds = min(seconds, self.deadline - time.monotonic() - _SECONDS_TO_STOP)
        environment = {**os.environ, "FT_CACHE_DIR": str(self.scratch / "cache"), **(variables or {})}
        with self.log.open("ab", buffering=0) as log, contextlib.ExitStack() as stack:
            log.write(f"\n$ python -m {shlex.join(words)}\n".encode())
            start = log.tell()
            process = subprocess.Popen(
                [sys.executable, "-X", "faulthandler", "-m", *words],
                cwd=ROOT,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=stack.enter_context(stdout.open("wb")) if stdout else log,
                stderr=log,
                process_group=0,
            )
            try:
                status = process.wait(seconds)
            except subprocess.TimeoutExpired:
                raise Failed(f"It was stopped after {seconds:.0f} s.") from None
            finally:
                _stop(process)
        if status:
            output = self.log.read_bytes()[start:].decode(errors="replace").strip()
            last = (re.findall(r"^[\w.]*Error: .*", output, re.MULTILINE) or [output.rpartition("\n")[2]])[-1]
            raise Failed(f"Exit status {status}: {last[:300]}")


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Interrupted first, so that it can say where it was. No child of its own may go on holding the GPU."""
    process.send_signal(signal.SIGINT)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_SECONDS_TO_STOP)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
