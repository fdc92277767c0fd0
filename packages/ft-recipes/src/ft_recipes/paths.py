"""Paths as users type them."""

import glob
import os
from pathlib import Path


def user_path(text: str | Path) -> Path:
    """With `~` expanded. Unlike `Path.expanduser`, it leaves `~typo` for the message about a missing file."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def absolute(place: str) -> str:
    """A local path or glob made absolute; a hub id as it is."""
    path = user_path(place)
    return str(path.absolute()) if path.exists() or glob.glob(str(path), recursive=True) else place  # noqa: PTH207
