"""Generating text: the key-value cache, the sampler, and the loop that drives a model with them."""

from ft_models.generation.engine import generate

__all__ = ["generate"]
