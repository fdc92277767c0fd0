"""This machine's matmul rate over the time that some candidates take turns, sampled between the turns."""

import contextlib
import itertools
import json
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tools.benchmark.harness.runs import ROOT

_LEAST_SECONDS = 0.25
# Long turns leave few samples, so each is made longer.
_SHARE_OF_TURN = 0.04


class Sample(NamedTuple):
    time: float
    rates: dict[str, list[float]]
    """FLOP/s of each shape, under "torch" and, where there are kernels, "int16"."""


@contextlib.contextmanager
def sampling(samples: list[Sample]) -> Iterator[Callable[[], None]]:
    """Gives a function that adds a sample. Between calls the sampler is suspended, so no thread of it spins."""
    command = [sys.executable, "-m", "tools.benchmark.harness.matmul_worker"]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:

        def sample() -> None:
            assert worker.stdin and worker.stdout
            turn = time.perf_counter() - samples[-1].time if samples else 0.0
            worker.send_signal(signal.SIGCONT)
            worker.stdin.write(f"{max(_LEAST_SECONDS, _SHARE_OF_TURN * turn)}\n".encode())
            worker.stdin.flush()
            rates = json.loads(worker.stdout.readline())
            worker.send_signal(signal.SIGSTOP)
            samples.append(Sample(time.perf_counter(), rates))

        try:
            yield sample
        finally:
            worker.kill()


def average_rate(samples: Sequence[Sample], kind: str) -> float:
    """The best shape's mean over time. Each sample's best shape would add up lucky moments instead."""

    def flops(shape: int) -> float:
        return sum(
            (after.time - before.time) * (before.rates[kind][shape] + after.rates[kind][shape]) / 2
            for before, after in itertools.pairwise(samples)
        )

    return max(map(flops, range(len(samples[0].rates[kind])))) / (samples[-1].time - samples[0].time)
