"""From users' files to rows of token ids and labels."""

from ft_recipes.data.config import DatasetConfig
from ft_recipes.data.dataset import Dataset, Example
from ft_recipes.data.describe import describe_data
from ft_recipes.data.load import load_data

__all__ = ["Dataset", "DatasetConfig", "Example", "describe_data", "load_data"]
