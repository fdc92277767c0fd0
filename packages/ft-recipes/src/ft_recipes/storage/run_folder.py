"""A run's folder: who may write to it, and the files that it holds besides checkpoints."""

import dataclasses
import datetime
import itertools
import json
import os
import re
from pathlib import Path
from typing import Any

import filelock

from ft_recipes.config import Config
from ft_recipes.config.loading import as_yaml
from ft_recipes.errors import InputError
from ft_recipes.loop import StepRecord
from ft_recipes.storage import atomic

RESULTS = ("adapter", "model")
_LOCK = ".lock"
_HEADER = "# The resolved config of an ft run.\n"
_WRITTEN = ("config.yaml", "metrics.jsonl", "summary.json", "checkpoints", *RESULTS)
_LEFTOVER = re.compile(rf"({'|'.join(_WRITTEN)}|step-\d+)(\.removed|{atomic.PARTIAL})+")


def new_run_path(recipe: str) -> Path:
    """Creates the folder, so that two runs started in one second get one each."""
    stem = f"{recipe}-{datetime.datetime.now():%Y%m%d-%H%M%S}"
    for attempt in itertools.count(1):
        path = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError as error:
            raise InputError(f"{path} cannot be created: {error.strerror}. Set output_dir.") from None
        break
    return path


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self._metrics = path / "metrics.jsonl"
        self._lock = filelock.FileLock(path / _LOCK, thread_local=False)

    def check(self, config: Config) -> None:
        """Refuse a folder that the run could not use, or in which it would destroy something."""
        existing = next(path for path in (self.path, *self.path.absolute().parents) if path.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise InputError(f"output_dir={self.path}: {existing} is not a writable folder. Choose another.")
        if not self.path.exists():
            return
        if (self.path / _LOCK).exists() and not self._lock.is_locked:
            self._acquire()
            self.release()
        names = {entry.name for entry in self.path.iterdir() if not _LEFTOVER.fullmatch(entry.name)} - {_LOCK}
        if names and not (config.overwrite or config.resume_from_checkpoint):
            raise InputError(
                f"output_dir={self.path} is not empty. Choose another folder, continue its run with "
                "resume_from_checkpoint=true, or replace that run with overwrite=true."
            )
        in_the_way = sorted(names.intersection(_WRITTEN))
        if in_the_way and not self._holds_a_run():
            raise InputError(
                f"output_dir={self.path} holds {in_the_way[0]}, which no run wrote. Choose another folder."
            )
        for place in (config.model, *(dataset.path for dataset in config.train_sets + config.val_sets)):
            if any(
                Path(place).expanduser().resolve().is_relative_to(self.path.resolve() / name)
                for name in in_the_way
            ):
                raise InputError(
                    f"{place} is an input of this run, which would replace it. Choose another output_dir."
                )

    def _holds_a_run(self) -> bool:
        config = self.path / "config.yaml"
        return config.is_file() and config.read_bytes().startswith(_HEADER.strip().encode())

    def claim(self, config: Config) -> None:
        """Keep other runs out until `release`, or until this process ends in any way."""
        self.path.mkdir(parents=True, exist_ok=True)
        self._acquire()
        self.check(config)

    def _acquire(self) -> None:
        try:
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(
                f"Another run is writing to {self.path}. Wait for it, or choose another output_dir."
            ) from None

    def release(self) -> None:
        self._lock.release()

    def begin(self, config: Config, done: int, finished: bool) -> list[StepRecord]:
        """Make the folder what it was after step `done`, and return the records of those steps."""
        if config.overwrite:
            for name in reversed(_WRITTEN[1:]):
                atomic.remove(self.path / name)
        for leftover in (*self.path.iterdir(), *self.checkpoints.glob("*")):
            if _LEFTOVER.fullmatch(leftover.name):
                atomic.remove(leftover)
        if not finished:
            self._set_result_aside()
        atomic.write_text(self.path / "config.yaml", _HEADER + as_yaml(config))
        records = self._read_records()[:done]
        atomic.write_text(self._metrics, "".join(map(_line, records)))
        return records

    def _set_result_aside(self) -> None:
        """A finished run that trains on keeps what it had produced."""
        earlier = [self.path / name for name in (*RESULTS, "summary.json") if (self.path / name).exists()]
        if earlier:
            folder = next(
                p for n in itertools.count(1) if not (p := self.path / f"earlier-result-{n}").exists()
            )
            folder.mkdir()
            for path in earlier:
                path.rename(folder / path.name)

    def _read_records(self) -> list[StepRecord]:
        records = []
        for line in self._metrics.read_bytes().splitlines() if self._metrics.exists() else ():
            try:
                records.append(StepRecord(**json.loads(line)))
            except (ValueError, TypeError):  # A crash cut the last line short.
                break
        return records

    def log(self, record: StepRecord) -> None:
        with self._metrics.open("a", encoding="utf-8") as file:
            file.write(_line(record))

    def sync_metrics(self) -> None:
        atomic.sync(self._metrics)

    def write_summary(self, summary: dict[str, Any]) -> None:
        atomic.write_text(self.path / "summary.json", json.dumps(summary, indent=2) + "\n")


def _line(record: StepRecord) -> str:
    return (
        json.dumps({key: value for key, value in dataclasses.asdict(record).items() if value is not None})
        + "\n"
    )
