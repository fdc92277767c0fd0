"""Checking a config as far as that is possible without the weights."""

from collections.abc import Callable
from typing import Any

from ft_recipes.added_tokens import starting_weights
from ft_recipes.config import Config
from ft_recipes.data import describe_data
from ft_recipes.draft import Draft
from ft_recipes.inputs import read_inputs
from ft_recipes.loggers import check_loggers
from ft_recipes.mechanics import advise, choose_device, choose_optimizer
from ft_recipes.paths import user_path
from ft_recipes.placement import OneDevice
from ft_recipes.profiling.tracing import check_traced_steps
from ft_recipes.recipes import find_recipe
from ft_recipes.schedule import Schedule
from ft_recipes.storage.run_folder import RunFolder


def check_config(config: Config, *, files: bool = True, recipe: str | None = None) -> None:
    """Raise the InputError or ModelError that a run would, but download no weights and write no run.

    Without `files`, look for no model, data or folder. With `recipe`, its own checks are made too.
    """
    device = choose_device(config.device)
    choose_optimizer(config, device)
    check_loggers(config)
    if not files:
        return
    if config.output_dir is not None:
        RunFolder(user_path(config.output_dir), config).check()
    found = find_recipe(recipe or ("lora-single" if config.dpo is None else "dpo-single"))
    inputs = read_inputs(config, pairs=found.pairs)
    architecture, schedule = inputs.architecture, Schedule(config, len(inputs.train), 1)
    check_traced_steps(config.profiler, schedule.steps)
    draft = Draft.of(found, config, architecture, architecture.dtype, OneDevice(device), inputs, schedule)
    advise(config, architecture, draft.mechanics, draft.workload)
    if (folder := user_path(config.model)).is_dir():
        starting_weights(folder, inputs.tokenizer)


def preview_data(config: Config, progress: Callable[[int], None] | None = None) -> dict[str, Any]:
    """Counts, lengths and the first rows of what a run would train on."""
    inputs = read_inputs(config, progress, pairs=config.dpo is not None)
    return describe_data(inputs.train, inputs.val, inputs.tokenizer)
