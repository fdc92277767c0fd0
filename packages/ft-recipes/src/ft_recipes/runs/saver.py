"""Writing checkpoints in the background, telling when the next is due, and keeping the last few and the best."""

import dataclasses
import json
import os
import shutil
import time
import uuid
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from torch import Tensor

import ft_memory
from ft_recipes.build.saving import check_weights
from ft_recipes.machine.environment import free_host_memory
from ft_recipes.machine.placement import Placement
from ft_recipes.settings import Config
from ft_recipes.storage import atomic
from ft_recipes.storage.checkpoint import (
    FORMAT_VERSION,
    MANIFEST,
    OPTIMIZER,
    Checkpoint,
    Progress,
    checksums,
    newest_first,
    sealed,
    weights_key,
)
from ft_recipes.storage.own_files import remove_checkpoint
from ft_recipes.training.stepper import Stepper

# Training goes on during a write only if a copy of the state fits this easily in the host's free memory.
_MOST_OF_FREE_MEMORY = 0.25
# Saving by time may hold training up for this share of it.
_MOST_OF_THE_TIME = 0.05


class Saver:
    def __init__(
        self,
        folder: Path,
        placement: Placement,
        config: Config,
        settings: dict[str, Any],
        about: dict[str, Any],
        warnings: list[str],
    ) -> None:
        """Each checkpoint keeps the `warnings` that are in the list by then."""
        self._folder, self._placement = folder, placement
        self._settings, self._about, self._warnings = settings, about, warnings
        self._keep_last, self._minutes = config.keep_last_n_checkpoints, config.save_every_n_minutes
        self._budget = config.budget_bytes if placement.device.type == "cpu" else None
        self._saved_at, self._pause = time.monotonic(), 0.0
        self._thread = ThreadPoolExecutor(1, "ft-checkpoint")
        self._writing: Future[None] | None = None

    def is_due(self, step_seconds: float) -> bool:
        """Whether one more step would put more than `save_every_n_minutes` at risk, by this process's clock."""
        if self._minutes is None or (self._writing is not None and not self._writing.done()):
            return False
        unsaved = time.monotonic() - self._saved_at
        return unsaved + step_seconds >= 60 * self._minutes and self._pause <= _MOST_OF_THE_TIME * unsaved

    def save(self, stepper: Stepper, progress: Progress, *, last: bool, timed: bool) -> None:
        """With `last`, nothing is left to overlap with, so the state is written without being copied.

        A `timed` checkpoint is only a safeguard, and takes the place of none that was saved for another reason.
        """
        started = time.monotonic()
        self.wait()
        ft_memory.trim_heap()
        tensors = {OPTIMIZER + key: tensor for key, tensor in stepper.optimizer.state_dict().items()}
        for name, parameter in stepper.model.named_parameters():
            rows = self._placement.own_range(len(parameter))
            if parameter.requires_grad and rows:
                tensors[weights_key(name, rows)] = self._placement.local(parameter).detach()
        check_weights(stepper.model, self._placement, progress.step)
        path = self._folder / f"step-{progress.step}"
        atomic.partial_path(path).mkdir(parents=True, exist_ok=True)

        size = sum(tensor.nbytes for tensor in tensors.values()) * self._placement.world_size
        roomy = size < _MOST_OF_FREE_MEMORY * free_host_memory()
        roomy = roomy and (self._budget is None or ft_memory.peak_memory_bytes() + size < self._budget)
        background = all(self._placement.exchange(roomy and not last))
        tensors = _separate(tensors, copy=background)
        self._writing = self._thread.submit(self._write, tensors, path, progress, timed)
        if not background:
            self.wait()
        self._saved_at = time.monotonic()
        self._pause = self._saved_at - started

    def wait(self, *, block: bool = True) -> None:
        """Raise the error of the write in progress, if it had one."""
        if self._writing is not None and (block or self._writing.done()):
            writing, self._writing = self._writing, None
            writing.result()

    def _write(self, tensors: dict[str, Tensor], path: Path, progress: Progress, timed: bool) -> None:
        partial = atomic.partial_path(path)
        try:
            self._placement.save(tensors, partial, lambda files: self._finish(path, progress, timed, files))
        except BaseException:
            shutil.rmtree(partial, ignore_errors=True)
            raise

    def _finish(self, path: Path, progress: Progress, timed: bool, names: list[str]) -> None:
        partial = atomic.partial_path(path)
        files = [partial / name for name in names]
        manifest = {
            "format_version": FORMAT_VERSION,
            "progress": dataclasses.asdict(progress),
            "settings": self._settings,
            "timed": timed,
            "about": self._about,
            "warnings": list(self._warnings),
            "files": {file.name: file.stat().st_size for file in files},
            "checksums": checksums(files),
        }
        (partial / MANIFEST).write_text(json.dumps(sealed(manifest), indent=2), encoding="utf-8")
        for file in files:  # safetensors ignores the umask.
            shutil.copymode(partial / MANIFEST, file)
        remove_checkpoint(path)  # A damaged checkpoint that the run fell back from.
        if os.path.lexists(path):
            path.rename(path.with_name(f"files-of-{path.name}-{uuid.uuid4().hex[:8]}"))
        atomic.publish(path)
        self._prune(progress.step)

    def _prune(self, step: int) -> None:
        """Any checkpoint after `step` is damaged, and must not take the place of a good one."""
        opened = map(Checkpoint.open, newest_first(self._folder))
        whole = [found for found in opened if found and found.progress.step <= step]
        validated = [(found.progress.val_loss, found.progress.step) for found in whole]
        best = min(((loss, at) for loss, at in validated if loss is not None), default=(None, None))[1]
        asked_for = [found for found in whole if not found.timed][: self._keep_last]
        for found in whole[self._keep_last :]:
            if found.progress.step != best and found not in asked_for:
                remove_checkpoint(found.path)


def _separate(tensors: dict[str, Tensor], *, copy: bool) -> dict[str, Tensor]:
    """Contiguous tensors that share no memory, as safetensors wants them; with `copy`, a snapshot on the host."""
    seen, separate = set(), {}
    for key, tensor in tensors.items():
        address = tensor.untyped_storage().data_ptr()
        separate[key] = (tensor.to("cpu", copy=True) if copy or address in seen else tensor).contiguous()
        seen.add(address)
    return separate
