"""From users' files to rows of token ids and labels."""

import importlib
from typing import TYPE_CHECKING, Any

from ft_recipes.data.config import DatasetConfig

if TYPE_CHECKING:
    from ft_recipes.data.dataset import IGNORE, Dataset, Example
    from ft_recipes.data.describe import describe_data
    from ft_recipes.data.images import ImageTokens
    from ft_recipes.data.load import load_data

__all__ = ["IGNORE", "Dataset", "DatasetConfig", "Example", "ImageTokens", "describe_data", "load_data"]

# Reading a config must not wait for torch, which these import.
_MODULES = {
    **dict.fromkeys(("IGNORE", "Dataset", "Example"), "dataset"),
    "describe_data": "describe",
    "ImageTokens": "images",
    "load_data": "load",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
