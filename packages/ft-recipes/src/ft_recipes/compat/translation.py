"""From a torchtune config and its overrides to ft's settings, with every difference named."""

import logging
import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from ft_recipes.compat.datasets import translate_datasets
from ft_recipes.compat.interpolation import resolve
from ft_recipes.compat.keys import COMPONENT, Keys, Report
from ft_recipes.compat.models import translate_models
from ft_recipes.compat.named import named_tree
from ft_recipes.compat.overrides import SAME_MEANING, apply_theirs, key_of
from ft_recipes.compat.recipe_names import TWINS
from ft_recipes.compat.records import translate_records
from ft_recipes.compat.training import translate_training
from ft_recipes.errors import InputError
from ft_recipes.methods import FullConfig
from ft_recipes.paths import user_path
from ft_recipes.settings.files import named_configs

logger = logging.getLogger(__name__)

PREFIX = "torchtune:"


def their_config(recipe: str, config: str | Path | None) -> dict[str, Any] | None:
    """The config that torchtune ships under this name. A name that both have goes by the recipe's name."""
    name = str(config)
    if config is None or user_path(config).is_file() or (name in named_configs() and recipe not in TWINS):
        return None
    return named_tree(name.removeprefix(PREFIX))


def is_theirs(settings: dict[str, Any]) -> bool:
    return any(isinstance(section, dict) and COMPONENT in section for section in settings.values())


def translate(
    recipe: str, settings: dict[str, Any], overrides: Iterable[str]
) -> tuple[dict[str, Any], list[str]]:
    """Settings and overrides in ft's form. Those that are in it already pass through."""
    whole = is_theirs(settings)
    tree, base = (settings, {}) if whole else ({}, settings)
    typed = list(overrides)
    ours = apply_theirs(tree, typed, whole=whole)
    # Only a config's own cuda is loosened to auto.
    replaced = {*map(key_of, ours), *({"device"} & set(map(key_of, typed)))}
    translated, report = translate_tree(tree, base, replaced, whole=whole)

    if twin := TWINS.get(recipe):
        translated.setdefault("lora", {} if twin.lora else None)
        if whole and twin.lora != (translated["lora"] is not None):
            needs = "a lora_ or qlora_ builder" if twin.lora else "a builder without adapters"
            report.refusals.append(f"model: {recipe} needs {needs}. Change the recipe or the config.")
    if report.refusals:
        raise InputError("\n  ".join(["These torchtune settings cannot be honoured:", *report.refusals]))
    # Every process of a distributed run reads the config.
    if report.differences and os.environ.get("RANK", "0") == "0":
        logger.warning("\n  ".join(["Where this run differs from torchtune's:", *report.differences]))
    return _on_top_of(base, translated, recipe), ours


def translate_tree(
    tree: dict[str, Any], base: dict[str, Any], replaced: Collection[str], *, whole: bool
) -> tuple[dict[str, Any], Report]:
    """`whole` says that what the tree leaves out has torchtune's default."""
    report = Report()
    values, variables = resolve(tree)
    config = Keys(values, report)
    settings = translate_models(config, base, replaced)
    has_limit = any("max_seq_len" in keys for keys in (settings, replaced, base))
    settings |= translate_datasets(config, has_limit=has_limit) | translate_training(config)
    settings |= translate_records(config, settings.get("output_dir"))
    settings |= config.renamed(**{key: key for key in SAME_MEANING})
    # It clips nothing, and is how torchtune is asked to log the norm.
    if str(settings.get("clip_grad_norm")).lstrip(".").lower() == "inf":
        settings["clip_grad_norm"] = None
    for variable in sorted(variables):
        if variable in config and variable in FullConfig.model_fields and variable not in settings:
            config.differs(
                variable, "it only gives its value to ${...}, and is not read as ft's key of that name"
            )
        config.take(variable)
    settings |= config.renamed(**{key: key for key in FullConfig.model_fields})

    config.differs_unless("low_cpu_ram", False, "weights are always read a tensor at a time")
    config.differs_unless("cudnn_deterministic_mode", None, "torch's choice of algorithms is left as it is")
    if not str(config.take("collate_fn", "torchtune.")).startswith("torchtune."):
        config.refuse(
            "collate_fn", "ft makes its own batches, without padding. Remove it, as with '~collate_fn'"
        )
    if not config.flag("save_adapter_weights_only", not whole) and settings.get("lora", {}) is not None:
        config.differs("save_adapter_weights_only", "the result is the adapter alone; `ft export` merges it")
    if whole:
        _apply_their_defaults(config, settings, replaced)
    config.finish()
    return settings, report


def _apply_their_defaults(config: Keys, settings: dict[str, Any], replaced: Collection[str]) -> None:
    settings.setdefault("lr_scheduler", {}).setdefault("name", "constant")
    if "name" in (optimizer := settings.get("optimizer", {})):
        if "lr" not in optimizer and "optimizer.lr" not in replaced:
            config.differs("optimizer.lr", "without one, the rate is the recipe's default and not torch's")
        optimizer.setdefault("weight_decay", 0.01 if "adamw" in str(optimizer["name"]).lower() else 0.0)
    if settings.get("device") == "cuda" and "device" not in replaced:
        settings["device"] = "auto"
        config.differs("device", "cuda is read as auto, so a machine without a GPU trains on its CPU")
    if settings.get("seed") is None:
        settings["seed"] = 0
        config.differs("seed", "null is read as 0, not as a random seed")
    if "output_dir" not in settings:
        config.differs("output_dir", "the run gets a new folder under runs/")
    if settings.get("resume_from_checkpoint"):
        config.differs(
            "resume_from_checkpoint", "only ft's checkpoints are resumed; without one, the run starts anew"
        )


def _on_top_of(base: dict[str, Any], translated: dict[str, Any], recipe: str) -> dict[str, Any]:
    merged = dict(base)
    for key, value in translated.items():
        before = base.get(key)
        # A config's adapters are kept under a full recipe, to be refused there and not lost here.
        if key == "lora" and value is None and before is not None and recipe in TWINS:
            if recipe.startswith(("qat", "full_dpo")):
                raise InputError(f"{recipe} trains all weights, and the config has lora keys. Remove them.")
            continue
        joins = isinstance(before, dict) and isinstance(value, dict) and not key.startswith("dataset")
        merged[key] = before | value if joins else value
    return merged
