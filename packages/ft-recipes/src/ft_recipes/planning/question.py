"""What the planner is asked, and what it answers."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import ft_models
from ft_recipes.config import Config
from ft_recipes.mechanics import Mechanics
from ft_recipes.placement import Placement
from ft_recipes.planning.workload import Workload
from ft_recipes.recipes import Recipe

Imagine = Callable[[int, int, Any, bool], AbstractContextManager[Placement]]
"""From processes, shards, the kind of sharding and whether they have GPUs, to the first one's placement."""

KINDS = ("weights", "gradients", "optimizer", "activations", "overhead")


@dataclass(frozen=True)
class Question:
    recipe: Recipe
    config: Config
    architecture: ft_models.Architecture
    mechanics: Mechanics
    """With every `auto` switch off."""
    blocks: int
    workload: Workload
    device_type: str
    budget: int
    resident: int
    """What the process holds before it loads a model."""
    may_compile: bool
    shards: int = 1
    host_free: int | None = None
    """This process's share of the host's free memory. None for another machine."""
    imagine: Imagine | None = None


@dataclass(frozen=True)
class Choice:
    mechanics: Mechanics
    breakdown: dict[str, int]
    """The predicted peak, by kind."""
    host_bytes: int = 0
    """What a GPU's streamed weights and offloaded activations take of the host's memory."""

    @property
    def peak(self) -> int:
        return sum(self.breakdown.values())
