"""Keeps what ft wrote itself out of the data that a folder or a glob gives."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path

from ft_recipes.data import cache_folder

_RUN_MARKER = ".ft-run"
_IN_A_RUN = {
    *("metrics.jsonl", "summary.json", "samples.json", "loggers.json"),
    *("checkpoints", "adapter", "model", "quantized"),
}


def without_own_files(files: Iterable[Path], root: Path) -> list[Path]:
    """`root` is the folder that the user named. If it is a run's too, only what a run writes there goes."""
    tokens = cache_folder.location().resolve()

    @cache
    def is_own(folder: Path) -> bool:
        if folder in (root, folder.parent):
            return False
        marked = any((folder / marker).exists() for marker in (_RUN_MARKER, cache_folder.MARKER))
        return marked or folder.resolve() == tokens or is_written_by_run(folder) or is_own(folder.parent)

    def is_written_by_run(path: Path) -> bool:
        return path.name.removesuffix(".partial") in _IN_A_RUN and (path.parent / _RUN_MARKER).exists()

    return [file for file in files if not is_own(file.parent) and not is_written_by_run(file)]
