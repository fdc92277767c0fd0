"""Supervised fine-tuning, of adapters or of all weights, on cross-entropy or a user's loss."""

from ft_recipes.build.objective import Objective
from ft_recipes.build.setup import Setup
from ft_recipes.training.log_probs import WeightedTokens


def fine_tune(setup: Setup) -> Objective:
    return WeightedTokens()
