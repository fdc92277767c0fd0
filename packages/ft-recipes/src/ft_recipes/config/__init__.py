"""The typed config: its keys, and reading it from YAML and overrides."""

from ft_recipes.config.loading import load_config
from ft_recipes.config.schema import Config

__all__ = ["Config", "load_config"]
