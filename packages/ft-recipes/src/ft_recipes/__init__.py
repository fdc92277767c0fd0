"""Fine-tuning recipes: config, data, the training loop and a run's folder."""

from typing import TYPE_CHECKING

from ft_recipes.errors import DoesNotFit, InputError, RunError
from ft_recipes.lazy import imported_on_use
from ft_recipes.recipes import RECIPES, Recipe, find_recipe, named_configs, recipe_names

if TYPE_CHECKING:
    from ft_recipes.batches import MicroBatch
    from ft_recipes.checking import check_config, preview_data
    from ft_recipes.config import Config, load_config
    from ft_recipes.loop import StepRecord
    from ft_recipes.objective import Objective
    from ft_recipes.overview import Overview
    from ft_recipes.planning.plan import Plan, plan
    from ft_recipes.run import Run
    from ft_recipes.setup import Setup

__all__ = [
    "RECIPES",
    "Config",
    "DoesNotFit",
    "InputError",
    "MicroBatch",
    "Objective",
    "Overview",
    "Plan",
    "Recipe",
    "Run",
    "RunError",
    "Setup",
    "StepRecord",
    "check_config",
    "find_recipe",
    "load_config",
    "named_configs",
    "plan",
    "preview_data",
    "recipe_names",
]

# Imported on first use, so that listing recipes does not wait for torch.
_MODULES = {
    "Config": "config",
    "load_config": "config",
    "check_config": "checking",
    "preview_data": "checking",
    "Overview": "overview",
    "MicroBatch": "batches",
    "Objective": "objective",
    "Plan": "planning.plan",
    "plan": "planning.plan",
    "Run": "run",
    "Setup": "setup",
    "StepRecord": "loop",
}
__getattr__ = imported_on_use(__name__, _MODULES)
