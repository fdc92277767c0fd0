"""ft_training.json: what an adapter or a model needs to be used as it was trained, also without its run."""

import json
from pathlib import Path
from typing import Any

from xxhash import xxh3_128_hexdigest

from ft_recipes.errors import InputError
from ft_recipes.storage import records

FILE = "ft_training.json"
FORMAT_VERSION = 1


def base_checksum(identity: dict[str, Any]) -> str:
    return xxh3_128_hexdigest(json.dumps(identity, sort_keys=True).encode())


def write(folder: Path, provenance: dict[str, Any]) -> None:
    stored = {"format_version": FORMAT_VERSION, **provenance}
    (folder / FILE).write_text(json.dumps(stored, indent=2) + "\n", encoding="utf-8")


def read(folder: Path) -> dict[str, Any]:
    """Empty for a folder without the file."""
    stored = records.read_object(folder / FILE)
    if stored and (version := stored.pop("format_version", None)) != FORMAT_VERSION:
        raise InputError(
            f"{folder / FILE} has format {version}, and this ft reads {FORMAT_VERSION}. Upgrade ft."
        )
    for key, value in stored.items():
        if not isinstance(value, (int if key == "image_size" else str) | None):
            raise InputError(f"{folder / FILE}: {key} cannot be {value!r:.80}. Restore the file.")
    return stored


def settings_in(folder: Path) -> dict[str, Any]:
    """What it says, under the keys of a run's config.yaml."""
    if not (stored := read(folder)):
        return {}
    return {
        "dtype": stored.get("dtype") or "auto",
        "compute_dtype": stored.get("compute_dtype") or "auto",
        "dataset": {"system_prompt": stored.get("system_prompt")},
        "vision": {"image_size": stored.get("image_size")},
    }
