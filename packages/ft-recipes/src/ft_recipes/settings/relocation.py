"""A run's config.yaml belongs to the folder that it lies in, also after that was copied or moved."""

import glob
import logging
from pathlib import Path
from typing import Any

from ft_recipes.errors import InputError
from ft_recipes.paths import user_path

logger = logging.getLogger(__name__)


def is_runs_own(config_file: Path) -> bool:
    return config_file.name == "config.yaml" and config_file.with_name("metrics.jsonl").exists()


def relocated(settings: dict[str, Any], run: Path) -> dict[str, Any]:
    """With each input that has moved along with the run's folder named where it is now."""
    earlier = settings.get("output_dir")

    def moved(value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {name: moved(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [moved(item) for item in value]
        is_place = key in ("model", "teacher", "chat_template", "path", "image_dir") and isinstance(
            value, str
        )
        if not (is_place and isinstance(earlier, str) and Path(value).is_relative_to(earlier)):
            return value
        place = run.absolute() / Path(value).relative_to(earlier)
        return str(place) if place.exists() or glob.glob(str(place), recursive=True) else value  # noqa: PTH207

    return moved(settings)


def choose_folder(settings: dict[str, Any], run: Path) -> None:
    """For a run's own config with no output_dir typed: resume where it lies, and repeat it in a new folder."""
    if not isinstance(settings.get("output_dir"), str):
        return
    named = user_path(settings["output_dir"])
    is_elsewhere = named.resolve() != run.resolve()
    if settings.get("overwrite"):
        if is_elsewhere:
            raise InputError(
                f"overwrite=true could mean {run}, where the config lies, or {named}, which it names. "
                "Add output_dir= with the one to replace."
            )
    elif settings.get("resume_from_checkpoint"):
        settings["output_dir"] = str(run) if is_elsewhere else settings["output_dir"]
    else:
        if not is_runs_own(named / "config.yaml"):  # A move cannot be told from an edit.
            logger.warning(
                "%s names output_dir=%s, but lies in another run, so this run gets a new folder. "
                "To choose one, add output_dir= to the command.",
                *(run / "config.yaml", named),
            )
        del settings["output_dir"]
