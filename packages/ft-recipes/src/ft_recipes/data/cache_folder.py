"""The token cache's folder: private, and kept within a limit by removing the entries used longest ago."""

import os
import re
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from ft_recipes.errors import InputError
from ft_recipes.paths import cache_root
from ft_recipes.sizes import parse_size

MARKER = ".ft-cache"
PRIVATE_FOLDER, PRIVATE_FILE = 0o700, 0o600
_DEFAULT_LIMIT = "20GiB"
_ENTRY = re.compile(r"[0-9a-f]{32}(\.partial)?")
_IN_AN_ENTRY = re.compile(r"tokens\.bin|documents\.bin|summary\.json|checksum|image-[0-9a-f]{32}")


def location() -> Path:
    return cache_root() / "tokens"


def limit() -> int:
    text = os.environ.get("FT_CACHE_LIMIT") or _DEFAULT_LIMIT
    try:
        return parse_size(text)
    except ValueError:
        raise InputError(f"FT_CACHE_LIMIT is {text!r}. Set it to a size, such as {_DEFAULT_LIMIT}.") from None


def prepare(tokens: Path) -> None:
    """A folder that FT_CACHE_DIR names may serve others too, so only ft's own inside it is closed."""
    for folder in (tokens.parent, tokens, tokens / "locks"):
        folder.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
    with suppress(OSError):  # Some file systems have no modes.
        tokens.chmod(PRIVATE_FOLDER)
    (tokens / MARKER).touch(PRIVATE_FILE)


def files_of(entry: Path) -> list[Path]:
    """Those that ft wrote."""
    return sorted(file for file in entry.iterdir() if _IN_AN_ENTRY.fullmatch(file.name))


def remove(entry: Path) -> None:
    with suppress(OSError):
        for file in files_of(entry):
            file.unlink()
        entry.rmdir()


def guard(entry: Path) -> BaseFileLock:
    """Held to build, claim or remove the entry. Entries share 256 of them, since a lock is unsafe to delete."""
    return _lock(entry.parent / "locks" / f"{entry.name[:2]}.lock")


def claim(entry: Path) -> Callable[[], None]:
    """Keeps the entry until the result is called, or this process ends in any way."""
    path, process = entry.parent / "locks" / f"{entry.name}-{uuid.uuid4().hex}.claim", os.getpid()
    lock = _lock(path)
    with guard(entry):
        lock.acquire()
    with suppress(FileNotFoundError):
        os.utime(entry)

    def release() -> None:
        if os.getpid() == process:  # A forked child shares the lock, and must leave it to its parent.
            lock.release()
            with suppress(OSError):
                path.unlink()

    return release


def trim(tokens: Path, most: int) -> None:
    """Also removes what killed builds have left."""
    entries = []
    for entry in tokens.iterdir():
        if _ENTRY.fullmatch(entry.name) and not entry.is_symlink():
            with suppress(OSError):  # Another process has just removed it.
                size = sum(file.stat().st_size for file in files_of(entry))
                entries.append((entry.stat().st_mtime_ns, size, entry))
    total = sum(size for _, size, _ in entries)
    for _, size, entry in sorted(entries):
        if total > most or entry.suffix:
            with suppress(OSError), guard(entry).acquire(blocking=False):
                if entry.suffix or not _is_claimed(entry):
                    remove(entry)
                    total -= size


def _is_claimed(entry: Path) -> bool:
    for path in (entry.parent / "locks").glob(f"{entry.name}-*.claim"):
        try:
            with _lock(path).acquire(blocking=False):
                pass
        except Timeout:
            return True
        path.unlink(missing_ok=True)
    return False


def _lock(path: Path) -> BaseFileLock:
    return FileLock(path, mode=PRIVATE_FILE, thread_local=False)
