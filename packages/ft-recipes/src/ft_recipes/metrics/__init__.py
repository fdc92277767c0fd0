"""Task metrics: how well generated answers agree with their references, with confidence intervals."""

from ft_recipes.metrics.names import SHARES, as_text, before_and_after, title_of

__all__ = ["SHARES", "as_text", "before_and_after", "title_of"]
