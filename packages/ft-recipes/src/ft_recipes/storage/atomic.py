"""Writing so that a crash at any moment leaves either the old state or the new one."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

PARTIAL = ".partial"


def partial_path(path: Path) -> Path:
    return path.with_name(path.name + PARTIAL)


def sync(path: Path) -> None:
    if sys.platform == "win32" and path.is_dir():  # Windows cannot open a folder.
        return
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def obstacle(folder: Path) -> str | None:
    """Why nothing could be written in the folder, which need not exist yet."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    writable = existing.is_dir() and os.access(existing, os.W_OK)
    return None if writable else f"{existing} is not a writable folder"


def write_text(path: Path, text: str, mode: int = 0o666) -> None:
    """The file has at most the permissions of `mode`, from its first byte on."""
    with writing(path) as partial:
        remove(partial)
        partial.touch(mode)
        partial.write_text(text, encoding="utf-8")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Where to write the file or folder. It is published if the block succeeds, and removed if not."""
    try:
        yield partial_path(path)
        publish(path)
    finally:
        remove(partial_path(path))


def publish(path: Path) -> None:
    """Put the file or folder at `partial_path(path)` on disk, then in the place of `path`."""
    partial = partial_path(path)
    for written in (*(partial.rglob("*") if partial.is_dir() else ()), partial):
        sync(written)
    if path.is_dir():
        remove(path)
    partial.replace(path)
    sync(path.parent)


def remove(path: Path) -> None:
    """A folder is renamed first, so that a crash leaves no part of it under its own name."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
    elif path.name.endswith(PARTIAL):
        shutil.rmtree(path)
    else:
        doomed = path.with_name(f"{path.name}.removed{PARTIAL}")
        remove(doomed)
        shutil.rmtree(path.rename(doomed))
