"""What others get to see. A report, a model card or a tracker has names, but no folders or secrets."""

import os
import re
import stat
from pathlib import Path
from typing import Any

from ft_recipes.credentials import masked, masked_text
from ft_recipes.data.sources import input_files
from ft_recipes.settings import Config
from ft_recipes.storage.records import flattened

_SEPARATORS = re.escape("/" + os.sep)


def quoting_mode(config: Config) -> int:
    """The permissions for a file that quotes a run's rows: its owner's alone, unless anyone can read them all."""
    inputs = [input_files(dataset) for dataset in config.train_sets + config.val_sets]
    # A hub dataset has no files here, and may be private.
    return 0o666 if all(files and all(map(_is_public, files)) for files in inputs) else 0o600


def _is_public(path: Path) -> bool:
    try:
        reachable = all(folder.stat().st_mode & stat.S_IXOTH for folder in path.resolve().parents)
        return reachable and bool(path.stat().st_mode & stat.S_IROTH)
    except OSError:
        return False


def shareable(value: Any, settings: dict[str, Any]) -> Any:
    """Text, or nested values, with each local path cut to its last name and each secret masked.

    `settings` is the run's stored config. Its absolute paths tell which words are the names of folders, so
    that these are also found with spaces in them, and in relative paths.
    """
    places = [Path(place) for place in flattened(settings).values() if isinstance(place, str)]
    places += [Path(os.path.expanduser("~")), Path.cwd()]  # noqa: PTH111
    names = {name for place in places if place.is_absolute() for name in place.parts[1:]}
    known = "|".join(map(re.escape, sorted({*names, ".", ".."}, key=len, reverse=True)))
    separator, other = f"[{_SEPARATORS}]", rf"[^\s'\"{_SEPARATORS}]+"
    root = rf"(?:[a-z]+://(?=/)|~\w*|[A-Za-z]:(?!//))?{separator}+"
    start = rf"(?<![\w:.<>*@{_SEPARATORS}-])(?:{root}|(?=(?:{known}){separator}))"
    folders = re.compile(rf"{start}(?:(?:{known}|{other}){separator}+(?=[^\s'\"]))+")

    def cleaned(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: cleaned(child) for key, child in item.items()}
        if isinstance(item, list):
            return [cleaned(child) for child in item]
        return folders.sub("", masked_text(masked(item))) if isinstance(item, str) else item

    return cleaned(value)
