"""Making an export out of sight, so that it appears whole or not at all, and never in another file's place."""

import contextlib
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path

import filelock

from ft_recipes.errors import InputError, RunError
from ft_recipes.machine.exhaustion import is_disk_full
from ft_recipes.storage import atomic

_STAGE = re.compile(rf"\.ft-export-[0-9a-f]{{8}}{re.escape(atomic.PARTIAL)}")
# A stage holds these two. The system releases the lock when its process ends, however it ends.
_LOCK, _WORK = "lock", "export"


def check_free(path: Path, *, folder: bool) -> None:
    """An empty folder may be filled; nothing else may be replaced."""
    empty = folder and path.is_dir() and all(_STAGE.fullmatch(entry.name) for entry in path.iterdir())
    if os.path.lexists(path) and not empty:
        raise InputError(
            f"{path} exists, and an export replaces nothing. Choose another --output, or remove it."
        )
    home = _nearest_existing(path)
    if not home.is_dir() or not os.access(home, os.W_OK):
        raise InputError(f"--output {path}: {home} is not a writable folder. Choose another.")


@contextlib.contextmanager
def staging(output: Path) -> Iterator[Path]:
    """A hidden folder on the disk of `output`, removed afterwards or, after a kill, by the next export there."""
    home = _nearest_existing(output)
    _remove_abandoned(home)
    stage = home / f".ft-export-{uuid.uuid4().hex[:8]}{atomic.PARTIAL}"
    try:
        stage.mkdir()
        with filelock.FileLock(stage / _LOCK):
            # Only now, so that a stage with this folder and a free lock is certainly abandoned.
            (stage / _WORK).mkdir()
            yield stage / _WORK
    except OSError as error:
        advice = "Free some space." if is_disk_full(error) else "Choose another --output."
        raise RunError(f"{output} could not be written ({error}). {advice}") from error
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def _remove_abandoned(home: Path) -> None:
    for stage in home.glob(".ft-export-*"):
        with contextlib.suppress(OSError):  # Among them the Timeout of a lock that is held.
            is_stage = _STAGE.fullmatch(stage.name) and not stage.is_symlink()
            if is_stage and {entry.name for entry in stage.iterdir()} == {_LOCK, _WORK}:
                with filelock.FileLock(stage / _LOCK, blocking=False):
                    shutil.rmtree(stage / _WORK)
                shutil.rmtree(stage)


def publish(moves: Mapping[Path, Path]) -> None:
    """Move each staged file or folder to its place, or none of them."""
    for staged in moves:
        for written in (*(staged.rglob("*") if staged.is_dir() else ()), staged):
            atomic.sync(written)
    with contextlib.ExitStack() as undo:
        for staged, place in moves.items():
            for parent in reversed(place.absolute().parents):
                if not parent.exists():
                    parent.mkdir()
                    undo.callback(parent.rmdir)
            # Both fail on a name that was taken while the export ran.
            if staged.is_dir():
                check_free(place, folder=True)
                staged.rename(place)
                undo.callback(shutil.rmtree, place)
            else:
                place.touch(exist_ok=False)
                undo.callback(place.unlink)
                staged.replace(place)
        undo.pop_all()


def _nearest_existing(path: Path) -> Path:
    return next(place for place in (path.absolute(), *path.absolute().parents) if os.path.lexists(place))
