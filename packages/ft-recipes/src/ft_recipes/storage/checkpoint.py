"""Reading checkpoints.

Format 1 is a folder `step-N` with `checkpoint.json` and safetensors files. Tensors are keyed by the rows they
hold, `weights/NAME@FIRST:END` and `optimizer/NAME@FIRST:END/ENTRY`, so any number of processes can read them.
"""

import json
import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from ft_recipes.errors import InputError, RunError
from ft_recipes.placement import Placement

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"
WEIGHTS, OPTIMIZER = "weights/", "optimizer/"


@dataclass(frozen=True)
class Progress:
    """What a run knows after a step, besides its tensors."""

    step: int = 0
    val_loss: float | None = None
    val_loss_before: float | None = None
    best_val_loss: float | None = None
    best_step: int | None = None
    validations_since_best: int = 0

    def after(self, step: int, val_loss: float | None) -> "Progress":
        moved = replace(self, step=step, val_loss=val_loss)
        if val_loss is None:
            return moved
        if self.best_val_loss is None or val_loss < self.best_val_loss:
            return replace(moved, best_val_loss=val_loss, best_step=step, validations_since_best=0)
        return replace(moved, validations_since_best=self.validations_since_best + 1)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    progress: Progress
    settings: dict[str, Any]
    files: list[Path]

    @classmethod
    def open(cls, path: Path) -> "Checkpoint | None":
        """None unless every file is there and whole."""
        try:
            manifest = json.loads((path / MANIFEST).read_bytes())
            version = manifest["format_version"]
            if version == FORMAT_VERSION:
                sizes = {path / Path(name).name: size for name, size in manifest["files"].items()}
                if any(file.stat().st_size != size for file, size in sizes.items()):
                    return None
                _Tensors(list(sizes), WEIGHTS)
                return cls(path, Progress(**manifest["progress"]), manifest["settings"], list(sizes))
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError, SafetensorError):
            return None
        # Not damage: passing over it would throw away steps that may be there on the next try.
        except OSError as error:
            raise RunError(
                f"{path} cannot be read ({error}). Try again, or remove it to fall back."
            ) from None
        raise InputError(
            f"{path} has format {version}, and this ft reads format {FORMAT_VERSION}. Upgrade ft."
        )

    @torch.no_grad()
    def load_weights(self, model: nn.Module, placement: Placement) -> None:
        tensors = _Tensors(self.files, WEIGHTS)
        spans: dict[str, list[range]] = {}
        for key in tensors:
            name, first, end = re.split("[@:]", key)
            spans.setdefault(name, []).append(range(int(first), int(end)))
        trainable = {
            name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad
        }
        for name in sorted(spans.keys() | trainable.keys()):
            if name not in trainable or sum(map(len, spans.get(name, ()))) != len(trainable[name]):
                raise InputError(
                    f"{self.path} does not fit this model at {name}. Resume with the run's own config."
                )
            own, held = placement.own_range(len(trainable[name])), placement.local(trainable[name])
            for span in spans[name]:
                first, end = max(own.start, span.start), min(own.stop, span.stop)
                if first < end:
                    saved = tensors[weights_key(name, span).removeprefix(WEIGHTS)]
                    held[first - own.start : end - own.start] = saved[first - span.start : end - span.start]

    def load_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        try:
            optimizer.load_state_dict(_Tensors(self.files, OPTIMIZER))  # type: ignore[arg-type]
        except ValueError as error:
            raise InputError(
                f"{self.path} does not fit the optimizer: {error} Restore its options."
            ) from None


def weights_key(name: str, rows: range) -> str:
    return f"{WEIGHTS}{name}@{rows.start}:{rows.stop}"


class _Tensors(Mapping[str, Tensor]):
    """The tensors under one prefix, each read when it is asked for."""

    def __init__(self, files: list[Path], prefix: str) -> None:
        self._prefix = prefix
        self._files: dict[str, Path] = {}
        for file in files:
            with safe_open(file, "pt") as tensors:
                keys = tensors.keys()
                self._files |= {key.removeprefix(prefix): file for key in keys if key.startswith(prefix)}

    def __getitem__(self, key: str) -> Tensor:
        with safe_open(self._files[key], "pt") as tensors:
            return tensors.get_tensor(self._prefix + key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


def newest_first(folder: Path) -> list[Path]:
    paths = [path for path in folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name) and path.is_dir()]
    return sorted(paths, key=lambda path: -int(path.name.removeprefix("step-")))


def newest_whole(folder: Path) -> Checkpoint | None:
    for path in newest_first(folder):
        if checkpoint := Checkpoint.open(path):
            return checkpoint
        logger.warning("%s is incomplete or damaged, so the run falls back to what came before it.", path)
    return None
