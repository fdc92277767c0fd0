"""Checking a config as far as that is possible without the weights."""

from collections.abc import Callable
from typing import Any

import ft_models
from ft_recipes.config import Config
from ft_recipes.data import describe_data
from ft_recipes.inputs import read_inputs
from ft_recipes.mechanics import Workload, choose_device, choose_mechanics, choose_optimizer
from ft_recipes.paths import user_path
from ft_recipes.preparation import build_trainable
from ft_recipes.storage.run_folder import RunFolder


def check_config(config: Config, *, files: bool = True) -> None:
    """Raise the InputError or ModelError that a run would, but download no weights and write no run.

    Without `files`, look for no model, data or folder.
    """
    device = choose_device(config.device)
    choose_optimizer(config, device)
    if not files:
        return
    if config.output_dir is not None:
        RunFolder(user_path(config.output_dir), config).check()
    inputs = read_inputs(config)
    choose_mechanics(
        config, inputs.architecture, inputs.architecture.dtype, device, Workload(inputs.train.longest, 1, 1)
    )
    build_trainable(inputs.architecture, config, inputs.architecture.dtype)
    if (folder := user_path(config.model)).is_dir():
        ft_models.Weights(folder, ft_models.build_model(inputs.architecture))


def preview_data(config: Config, progress: Callable[[int], None] | None = None) -> dict[str, Any]:
    """Counts, lengths and the first rows of what a run would train on."""
    inputs = read_inputs(config, progress)
    return describe_data(inputs.train, inputs.val, inputs.tokenizer)
