"""Writing checkpoints in the background, and keeping the last few and the best."""

import dataclasses
import json
import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import ft_memory
from ft_recipes.environment import free_host_memory
from ft_recipes.errors import RunError
from ft_recipes.placement import Placement
from ft_recipes.storage import atomic
from ft_recipes.storage.checkpoint import (
    FORMAT_VERSION,
    MANIFEST,
    OPTIMIZER,
    WEIGHTS,
    Checkpoint,
    Progress,
    newest_first,
    weights_key,
)

# Training goes on during a write only if a copy of the state fits this easily in the host's free memory.
_MOST_OF_FREE_MEMORY = 0.25


class Saver:
    def __init__(
        self, folder: Path, placement: Placement, settings: dict[str, Any], keep_last: int, budget: int | None
    ) -> None:
        self._folder, self._placement = folder, placement
        self._settings, self._keep_last = settings, keep_last
        self._budget = budget if placement.device.type == "cpu" else None
        self._thread = ThreadPoolExecutor(1, "ft-checkpoint")
        self._writing: Future[None] | None = None

    def save(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, progress: Progress, *, last: bool
    ) -> None:
        """With `last`, nothing is left to overlap with, so the state is written without being copied."""
        self.wait()
        ft_memory.trim_heap()
        tensors = {OPTIMIZER + key: tensor for key, tensor in optimizer.state_dict().items()}
        for name, parameter in model.named_parameters():
            rows = self._placement.own_range(len(parameter))
            if parameter.requires_grad and rows:
                tensors[weights_key(name, rows)] = self._placement.local(parameter).detach()
        # A step's own numbers come from before its update, so they do not show that the update overflowed.
        finite = all(tensor.sum().isfinite() for key, tensor in tensors.items() if key.startswith(WEIGHTS))
        if not all(self._placement.exchange(finite)):
            raise RunError(
                f"Step {progress.step} left non-finite weights, which were not kept. Lower optimizer.lr."
            )
        path = self._folder / f"step-{progress.step}"
        atomic.partial_path(path).mkdir(parents=True, exist_ok=True)

        size = sum(tensor.nbytes for tensor in tensors.values()) * self._placement.world_size
        roomy = size < _MOST_OF_FREE_MEMORY * free_host_memory()
        roomy = roomy and (self._budget is None or ft_memory.peak_memory_bytes() + size < self._budget)
        background = all(self._placement.exchange(roomy and not last))
        tensors = _separate(tensors, copy=background)
        self._writing = self._thread.submit(self._write, tensors, path, progress)
        if not background:
            self.wait()

    def wait(self, *, block: bool = True) -> None:
        """Raise the error of the write in progress, if it had one."""
        if self._writing is not None and (block or self._writing.done()):
            writing, self._writing = self._writing, None
            writing.result()

    def _write(self, tensors: dict[str, Tensor], path: Path, progress: Progress) -> None:
        partial = atomic.partial_path(path)
        try:
            self._placement.save(tensors, partial, lambda files: self._finish(path, progress, files))
        except BaseException:
            shutil.rmtree(partial, ignore_errors=True)
            raise

    def _finish(self, path: Path, progress: Progress, names: list[str]) -> None:
        partial = atomic.partial_path(path)
        files = [partial / name for name in names]
        manifest = {
            "format_version": FORMAT_VERSION,
            "progress": dataclasses.asdict(progress),
            "settings": self._settings,
            "files": {file.name: file.stat().st_size for file in files},
        }
        (partial / MANIFEST).write_text(json.dumps(manifest, indent=2), encoding="utf-8")
        for file in files:  # safetensors ignores the umask.
            shutil.copymode(partial / MANIFEST, file)
        atomic.publish(path)
        self._prune()

    def _prune(self) -> None:
        whole = [found for found in map(Checkpoint.open, newest_first(self._folder)) if found]
        validated = [(found.progress.val_loss, found.progress.step) for found in whole]
        best = min(((loss, at) for loss, at in validated if loss is not None), default=(None, None))[1]
        for found in whole[self._keep_last :]:
            if found.progress.step != best:
                atomic.remove(found.path)


def _separate(tensors: dict[str, Tensor], *, copy: bool) -> dict[str, Tensor]:
    """Contiguous tensors that share no memory, as safetensors wants them; with `copy`, a snapshot on the host."""
    seen, separate = set(), {}
    for key, tensor in tensors.items():
        address = tensor.untyped_storage().data_ptr()
        separate[key] = (tensor.to("cpu", copy=True) if copy or address in seen else tensor).contiguous()
        seen.add(address)
    return separate
