"""Runs candidates in turns, a step each, with the others suspended.

A shared machine's speed can halve from one minute to the next. Taking turns gives every candidate the same mix.
"""

import contextlib
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from tools.benchmark.harness.runs import Command, Run, finish, start

_POLL_SECONDS = 0.01


def run_in_turns(
    commands: Mapping[str, Command], steps: int, between_turns: Callable[[], None] = lambda: None
) -> dict[str, Run]:
    """`between_turns` is called before the first turn and after each, while no candidate runs."""
    with tempfile.TemporaryDirectory() as root, contextlib.ExitStack() as stack:
        folders = {name: Path(root, name) for name in commands}
        processes: dict[str, subprocess.Popen[bytes]] = {}
        turns: dict[str, list[float]] = {name: [] for name in commands}
        runs = {}
        between_turns()
        for step in range(1, steps + 1):
            for name, folder in folders.items():
                if step == 1:
                    processes[name] = start(commands[name], folder)
                    stack.callback(processes[name].kill)
                turns[name].append(take_turn(processes[name], folder / "metrics.jsonl", step))
                # One that has failed is reported at once, not after the others' last turn.
                if step < steps and not processes[name].poll():
                    processes[name].send_signal(signal.SIGSTOP)
                else:
                    runs[name] = timed_by_turns(finish(processes[name], folder), turns[name])
                between_turns()
        return runs


def take_turn(process: subprocess.Popen[bytes], metrics: Path, step: int) -> float:
    """The seconds until `metrics` has that step's line, or the process ends."""
    started = time.perf_counter()
    process.send_signal(signal.SIGCONT)
    while process.poll() is None and not (metrics.exists() and metrics.read_bytes().count(b"\n") >= step):
        time.sleep(_POLL_SECONDS)
    return time.perf_counter() - started


def timed_by_turns(run: Run, turns: list[float]) -> Run:
    """A candidate's own clock ran on while it was suspended. Its first turn also held its start-up."""
    seconds = [run.steps[0]["seconds"], *turns[1:]]
    steps = [step | {"seconds": taken} for step, taken in zip(run.steps, seconds, strict=True)]
    return Run(
        run.summary | {"train_seconds": sum(seconds), "tokens_per_s": run.tokens / sum(seconds)}, steps
    )
