"""Generating text: an engine that runs many requests together on a model's own weights."""

from ft_models.generation.engine import Engine, generate
from ft_models.generation.request import Constraint, Generation, Request

__all__ = ["Constraint", "Engine", "Generation", "Request", "generate"]
