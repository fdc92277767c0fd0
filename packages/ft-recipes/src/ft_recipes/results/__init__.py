"""Opening what a run has stored: an adapter, a model or a checkpoint."""

from ft_recipes.results.result import Result, find_result

__all__ = ["Result", "find_result"]
