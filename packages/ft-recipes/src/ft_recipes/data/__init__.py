"""From users' files to rows of token ids and labels."""

from typing import TYPE_CHECKING

from ft_recipes.data.config import DatasetConfig
from ft_recipes.lazy import imported_on_use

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
__getattr__ = imported_on_use(__name__, _MODULES)
