"""Keeps tokenised datasets between runs, under a key of everything that their tokens depend on."""

import json
import os
import shutil
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path
from xxhash import xxh3_128

from ft_recipes.data.config import DatasetConfig
from ft_recipes.data.encoding import Encoding
from ft_recipes.data.image_files import are_unchanged
from ft_recipes.data.sources import Source
from ft_recipes.data.store import Store, StoreWriter
from ft_recipes.errors import RunError
from ft_recipes.paths import user_path

# These are places, or apply after tokenising. Any other setting, a future one too, is part of the key.
_NOT_IN_KEY = {"path", "image_dir", "packed", "weight"}


def cache_key(sources: list[Source], config: DatasetConfig, encoding: Encoding) -> str:
    images = encoding.image_tokens and [encoding.image_tokens.placeholder, encoding.image_tokens.fingerprint]
    settings = [
        config.model_dump(exclude=_NOT_IN_KEY),
        encoding.tokenizer.fingerprint,
        encoding.pairs,
        encoding.questions,
        images,
    ]
    contents = [source.fingerprint() for source in sources]
    digest = xxh3_128(json.dumps([contents, settings], sort_keys=True).encode())
    # A new version of this code may read the same file differently.
    for module in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(module.read_bytes())
    return digest.hexdigest()


def cached_store(key: str, sources: list[Source], fill: Callable[[StoreWriter], None]) -> Store:
    """Open the store for `key`. If there is none, one process fills it while the others wait."""
    root = user_path(os.environ.get("FT_CACHE_DIR") or str(user_cache_path("ft", appauthor=False)))
    folder = root / "tokens" / key
    source_folders = [source.folder for source in sources]
    if store := _open(folder, source_folders):
        return store
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if store := _open(folder, source_folders):
                return store
            _build(folder, fill)
            return Store(folder, source_folders)
    except OSError as error:
        raise RunError(
            f"The tokenised data cannot be written to {root} ({error.strerror or error}). "
            "Make room there, or set FT_CACHE_DIR to another folder."
        ) from error


def _open(folder: Path, source_folders: list[Path]) -> Store | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        store = Store(folder, source_folders)
        # The key cannot cover them: which images the rows name is known only once they have been read.
        if are_unchanged(store.report["image_files"], source_folders):
            return store
    return None


def _build(folder: Path, fill: Callable[[StoreWriter], None]) -> None:
    partial = folder.with_suffix(".partial")
    for leftover in (folder, partial):
        shutil.rmtree(leftover, ignore_errors=True)
    partial.mkdir()
    try:
        with closing(StoreWriter(partial)) as writer:
            fill(writer)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
