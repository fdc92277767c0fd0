"""`ft serve`: OpenAI's API in front of the generation engine. It needs the `serve` extra."""

from ft_recipes.serving.access import Listener
from ft_recipes.serving.server import Server

__all__ = ["Listener", "Server"]
