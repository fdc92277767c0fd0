"""What may leave this machine, in a report, a model card or a tracker: names, but no folders or secrets."""

import os
import re
from pathlib import Path
from typing import Any

from ft_recipes.credentials import masked, masked_text
from ft_recipes.storage.records import flattened

_SEPARATORS = re.escape("/" + os.sep)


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
