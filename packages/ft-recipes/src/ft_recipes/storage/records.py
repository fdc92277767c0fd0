"""Reading what a run wrote about itself, whether it has finished or not."""

import contextlib
import json
from pathlib import Path
from typing import Any

from ft_recipes.errors import InputError
from ft_recipes.settings import files

MANIFEST = "checkpoint.json"


def is_run(folder: Path) -> bool:
    return (folder / "config.yaml").is_file() and (folder / "metrics.jsonl").is_file()


def read_settings(run: Path) -> dict[str, Any]:
    return files.read_settings(run / "config.yaml")


def read_object(path: Path) -> dict[str, Any]:
    """A JSON object; empty if the file is absent."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file. Restore the file.")
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read ({error}). Restore the file.") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} is not a JSON object. Restore the file.")
    return value


def read_steps(run: Path) -> list[dict[str, Any]]:
    """A crash can cut the last line short, the run may be writing it now, and a failing disk can spoil any."""
    steps = []
    for line in (run / "metrics.jsonl").read_bytes().splitlines():
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(step := json.loads(line), dict) and "step" in step:
                steps.append(step)
    return steps


def flattened(settings: Any, key: str = "") -> dict[str, Any]:
    """Nested settings under the dotted keys of the command line."""
    if isinstance(settings, list) and any(isinstance(item, dict) for item in settings):
        settings = dict(enumerate(settings))
    if not isinstance(settings, dict):
        return {key: settings}
    parts = (flattened(value, f"{key}.{name}" if key else str(name)) for name, value in settings.items())
    return {name: value for part in parts for name, value in part.items()}
