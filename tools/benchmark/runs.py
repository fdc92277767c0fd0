"""Trains one candidate in a fresh process and reads back what it measured."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Run:
    """A finished run: its summary.json, and the step lines of its metrics.jsonl."""

    summary: dict[str, Any]
    steps: list[dict[str, Any]]

    @classmethod
    def read(cls, folder: Path) -> "Run":
        lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        summary = json.loads((folder / "summary.json").read_text())
        return cls(summary, [line for line in lines if "loss" in line])

    @property
    def tokens(self) -> int:
        return int(self.summary["tokens"])

    @property
    def seconds(self) -> float:
        return float(self.summary["train_seconds"])

    @property
    def tokens_per_s(self) -> float:
        return float(self.summary["tokens_per_s"])

    @property
    def peak_bytes(self) -> int:
        return int(self.summary["peak_memory_bytes"])

    @property
    def first_loss(self) -> float:
        return float(self.steps[0]["loss"])


def run_ft(recipe: str, *arguments: str, env: Mapping[str, str] | None = None, module: str = "ft_cli") -> Run:
    """Runs `ft run RECIPE ...` on the CPU, through `module` if that wraps ft's command line."""
    with tempfile.TemporaryDirectory() as folder:
        _python([module, "run", recipe, *arguments, "device=cpu", f"output_dir={folder}"], env or {})
        return Run.read(Path(folder))


def run_trl(*arguments: str) -> Run:
    """Runs `trl_worker` with these arguments."""
    with tempfile.TemporaryDirectory() as folder:
        _python(["tools.benchmark.trl_worker", *arguments, f"--output-dir={folder}"], {})
        return Run.read(Path(folder))


def _python(arguments: Sequence[str], env: Mapping[str, str]) -> None:
    # The child's results go to stderr so that stdout holds the report alone.
    command = [sys.executable, "-m", *arguments]
    status = subprocess.run(command, cwd=ROOT, env={**os.environ, **env}, stdout=sys.stderr).returncode
    if status:
        raise SystemExit(f"Exit status {status} from: {' '.join(command)}")
