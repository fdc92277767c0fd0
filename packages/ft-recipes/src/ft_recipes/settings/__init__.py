"""The keys that every recipe has, their rules, and settings as YAML. Nothing here imports torch."""

from ft_recipes.settings import yaml_text
from ft_recipes.settings.recipe import Recipe
from ft_recipes.settings.schema import Config, MethodSection

__all__ = ["Config", "MethodSection", "Recipe", "yaml_text"]
