"""From a recipe's defaults, a YAML file and `key=value` overrides to a checked config, and back to YAML."""

import difflib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ft_recipes.config import yaml_text
from ft_recipes.config.messages import explain
from ft_recipes.config.migration import keep_stored_split, migrated
from ft_recipes.config.rates import with_rate
from ft_recipes.config.relocation import choose_folder, is_runs_own, relocated
from ft_recipes.config.rules import check_rules
from ft_recipes.config.schema import Config, FsdpConfig, OptimizerConfig
from ft_recipes.credentials import masked
from ft_recipes.errors import InputError
from ft_recipes.paths import absolute, user_path
from ft_recipes.recipes import Recipe, find_recipe, named_configs
from ft_recipes.warning_log import WarningLog

# Stands for rows of max_seq_len tokens, where a plan is made without data.
NO_DATA = "(none)"
# Taken as typed, since a path may hold anything that YAML gives a meaning to.
_TEXT_KEYS = {
    "model",
    "teacher",
    "chat_template",
    "output_dir",
    "path",
    "system_prompt",
    "image_dir",
    "data_dir",
    "sheet",
    "split",
    "subset",
    "delimiter",
}


def load_config(
    recipe: str, config: str | Path | None = None, overrides: Iterable[str] = (), *, needs_data: bool = True
) -> Config:
    """Apply a named config or a file, then each override in turn, to the defaults. Raises InputError."""
    from ft_recipes.torchtune.translation import their_config, translate  # It imports this module.

    found, path = find_recipe(recipe), None
    settings = their_config(recipe, config) or {}
    if config is not None and not settings:
        path = _find_file(config)
        settings = read_settings(path)
        _drop_leftovers(settings, found)
    said = WarningLog()
    with said.listening():
        settings, overrides = translate(recipe, settings, overrides)
    typed = [apply_override(settings, override) for override in overrides]
    if path is not None and is_runs_own(path) and "output_dir" not in typed:
        choose_folder(settings, path.parent)
    if not needs_data and settings.get("dataset") is None:
        settings["dataset"] = {}
    if not needs_data and isinstance(settings["dataset"], dict):
        settings["dataset"].setdefault("path", NO_DATA)
    settings = migrated(settings, "The config")
    if "val_fraction" in typed and "val_split" not in typed and not settings["val_fraction"]:
        settings.pop("val_split", None)
    if settings.get("resume_from_checkpoint") and isinstance(folder := settings.get("output_dir"), str):
        stored = user_path(folder) / "config.yaml"
        keep_stored_split(settings, read_settings(stored) if is_runs_own(stored) and stored.is_file() else {})
    loaded = _validate(found, settings)
    loaded.warnings.extend(said.messages)
    return loaded


def _find_file(config: str | Path) -> Path:
    path, named = user_path(config), named_configs()
    if path.exists() and not path.is_dir():
        return path
    if str(config) in named:
        return named[str(config)]
    from ft_recipes.torchtune.named import config_names

    likely = difflib.get_close_matches(str(config), [*named, *config_names()], n=1)
    advice = f"Did you mean {likely[0]}?" if likely else "`ft ls` lists the names."
    raise InputError(f"The config {config} is neither a file nor a named config. {advice}")


def read_settings(path: Path) -> dict[str, Any]:
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file. Save the config to a file.")
    try:
        settings = yaml_text.parse(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    if not isinstance(settings, dict | None):
        raise InputError(f"{path} must hold `key: value` lines.")
    settings = migrated(settings or {}, path)
    return relocated(settings, path.parent) if is_runs_own(path) else settings


def _drop_leftovers(settings: dict[str, Any], recipe: Recipe) -> None:
    """A file that spells out every default serves the single-device recipes too."""
    if not recipe.distributed and settings.get("fsdp") == FsdpConfig().model_dump():
        del settings["fsdp"]


def apply_override(settings: dict[str, Any], override: str) -> str:
    key, equals, text = override.partition("=")
    *parents, last = parts = key.strip().split(".")
    if not equals or not all(parts):
        raise InputError(f"{override!r} is not an override. Write key=value with no spaces, as in epochs=2.")
    literal = (last in _TEXT_KEYS or "column_map" in parents) and text not in ("", "null", "None")
    value = text if literal else yaml_text.parse(text, override)
    node: Any = settings
    for depth, part in enumerate(parts):
        slot: Any = part
        if isinstance(node, list):
            if not (part.isdecimal() and int(part) < len(node)):
                parent = ".".join(parts[:depth])
                raise InputError(
                    f"{override}: {parent} is a list of {len(node)}. Name an item, as in {parent}.0."
                )
            slot = int(part)
        elif not isinstance(node, dict):
            raise InputError(
                f"{override}: {'.'.join(parts[:depth])} is a single value, with no keys under it."
            )
        current = node[slot] if isinstance(node, list) else node.get(slot)
        if depth == len(parents):
            merges = isinstance(current, dict) and isinstance(value, dict) and part != "column_map"
            node[slot] = current | value if merges else value
        elif current is None:
            node[slot] = {}
        node = node[slot]
    return key.strip()


def _validate(recipe: Recipe, settings: dict[str, Any]) -> Config:
    for section in {"distill", "qat", "dpo", "options"}.intersection(recipe.keys):
        if settings.get(section) is None:
            settings[section] = {}
    if recipe.uses_lora:
        settings.setdefault("lora", {})
    if recipe.distributed and settings.get("fsdp") is None:
        settings["fsdp"] = {}
    optimizer = settings.setdefault("optimizer", {})
    if isinstance(optimizer, dict):  # null removes an option that a config set for another optimizer.
        settings["optimizer"] = {
            key: value
            for key, value in optimizer.items()
            if value is not None or key in OptimizerConfig.model_fields
        }
    try:
        config = Config.model_validate(settings)
    except ValidationError as error:
        raise InputError(explain(error)) from None
    check_rules(recipe, config)
    return with_rate(recipe, config)


def as_yaml(config: Config) -> str:
    """The config in a form that repeats the run from any working directory, but with no password or token."""
    settings: dict[str, Any] = config.model_dump() | {"overwrite": False, "resume_from_checkpoint": False}
    for key in ("model", "teacher", "output_dir"):
        settings[key] = settings[key] and absolute(settings[key])
    if config.chat_template and user_path(config.chat_template).is_file():
        settings["chat_template"] = absolute(config.chat_template)
    for key in ("dataset", "dataset_val"):
        for dataset in settings[key] if isinstance(settings[key], list) else filter(None, [settings[key]]):
            dataset["path"] = absolute(dataset["path"])
            dataset["image_dir"] = dataset["image_dir"] and absolute(dataset["image_dir"])
    return yaml_text.dump(masked(settings))
