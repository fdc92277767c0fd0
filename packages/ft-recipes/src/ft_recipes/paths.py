"""Paths as users type them."""

import glob
import os
from pathlib import Path

from platformdirs import user_cache_path

# Marks a folder as a run's. Hidden, so that it is not copied along with config.yaml.
RUN_MARKER = ".ft-run"
# Where a run keeps the rows that a program gave it.
GIVEN_ROWS = "given-rows"


def user_path(text: str | Path) -> Path:
    """With `~` expanded. Unlike `Path.expanduser`, it leaves `~typo` for the message about a missing file."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def absolute(place: str) -> str:
    """A local path or glob made absolute; a hub id as it is."""
    path = user_path(place)
    return str(path.absolute()) if path.exists() or glob.glob(str(path), recursive=True) else place  # noqa: PTH207


def cache_root() -> Path:
    return user_path(os.environ.get("FT_CACHE_DIR") or user_cache_path("ft", appauthor=False))


def private_cache(name: str) -> Path:
    """A folder of ft's cache, made if need be, that only this user can read. Raises OSError."""
    for folder in (cache_root(), cache_root() / name):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder
