"""Keeps what ft wrote itself out of the data that a folder or a glob gives."""

import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from ft_recipes.data import cache_folder
from ft_recipes.paths import GIVEN_ROWS, RUN_MARKER

_IN_A_RUN = re.compile(
    r"(config\.yaml|metrics\.jsonl|(summary|samples|loggers)\.json|report\.html|checkpoints|adapter|model|quantized"
    rf"|{GIVEN_ROWS}|earlier-result-\d+|traces|tensorboard|wandb)(\.removed)?(\.partial)?"
)


def without_own_files(files: Iterable[Path], root: Path) -> list[Path]:
    """`root` is the folder that the user named. Of a run's folder, only what a run writes there goes."""
    tokens = cache_folder.location().resolve()

    @cache
    def is_own(folder: Path) -> bool:
        if folder in (root, folder.parent):
            return False
        marked = (folder / cache_folder.MARKER).exists()
        return marked or folder.resolve() == tokens or is_written_by_run(folder) or is_own(folder.parent)

    def is_written_by_run(path: Path) -> bool:
        return bool(_IN_A_RUN.fullmatch(path.name)) and (path.parent / RUN_MARKER).exists()

    return [file for file in files if not is_own(file.parent) and not is_written_by_run(file)]
