"""Finding a recipe by its name, and loading its config. This is the one place that calls torchtune's translator."""

from ft_recipes.compat.copying import ft_form
from ft_recipes.recipes.catalogue import find_recipe, recipe_names
from ft_recipes.recipes.loading import load_config

__all__ = ["find_recipe", "ft_form", "load_config", "recipe_names"]
