"""Settings of an earlier format version, as today's settings with the same meaning."""

from pathlib import Path
from typing import Any

from ft_recipes.errors import InputError
from ft_recipes.paths import absolute

FORMAT_VERSION = 2
_DATASET_KEYS = ("dataset", "dataset_val")
_SWITCHES = ("all_files", "truncate_texts", "keep_empty_answers")


def migrated(settings: dict[str, Any], place: object) -> dict[str, Any]:
    """Settings that name no version are today's. `place` is for the message. Raises InputError."""
    version = settings.get("format_version")
    if type(version) is not int:
        return settings
    if version > FORMAT_VERSION:
        raise InputError(
            f"{place} has format_version {version}, and this ft reads up to {FORMAT_VERSION}. Upgrade ft."
        )
    return _from_version_1(settings) if version == 1 else settings


def _from_version_1(settings: dict[str, Any]) -> dict[str, Any]:
    """Version 1 holds out single rows, reads all of a folder, truncates texts and keeps empty answers."""
    settings = settings | {"format_version": 2}
    if settings.get("val_fraction"):
        settings.setdefault("val_split", "row")
    for key in settings.keys() & _DATASET_KEYS:
        entries = settings[key]
        settings[key] = list(map(_entry, entries)) if isinstance(entries, list) else _entry(entries)
    return settings


def _entry(entry: Any) -> Any:
    if not isinstance(entry, dict) or not isinstance(entry.get("path"), str):
        return entry
    path = Path(absolute(entry["path"]))  # Only a hub id stays relative.
    all_files = path.is_absolute() and not path.is_file()
    return dict.fromkeys(_SWITCHES, True) | {"all_files": all_files} | entry


def keep_stored_split(settings: dict[str, Any], stored: dict[str, Any]) -> None:
    """A run that is resumed by its first command divides its data as it did, whatever the defaults are now."""
    if settings.get("val_fraction") and "val_split" in stored:
        settings.setdefault("val_split", stored["val_split"])
    for key in _DATASET_KEYS:
        for entry, earlier in zip(_entries(settings.get(key)), _entries(stored.get(key)), strict=False):
            for switch in filter(earlier.get, _SWITCHES):
                entry.setdefault(switch, True)


def _entries(value: Any) -> list[dict[str, Any]]:
    return [entry for entry in (value if isinstance(value, list) else [value]) if isinstance(entry, dict)]
