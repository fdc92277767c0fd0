"""The keys that every recipe has, their rules, and configs as YAML. Nothing here imports torch."""

from ft_recipes.config import yaml_text
from ft_recipes.config.recipe import Recipe
from ft_recipes.config.schema import Config, MethodSection

__all__ = ["Config", "MethodSection", "Recipe", "yaml_text"]
