"""From users' files to rows of token ids and labels, and from those to each step's batches."""

from ft_recipes.data.dataset import IGNORE, Dataset, Example
from ft_recipes.data.describe import describe_data
from ft_recipes.data.images import ImageTokens
from ft_recipes.data.load import load_data
from ft_recipes.settings.dataset import DatasetConfig

__all__ = ["IGNORE", "Dataset", "DatasetConfig", "Example", "ImageTokens", "describe_data", "load_data"]
