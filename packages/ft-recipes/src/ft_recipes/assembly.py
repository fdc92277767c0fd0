"""A recipe's models and objective: put together and checked on the meta device, then loaded."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import torch

import ft_models
from ft_recipes.config import Config
from ft_recipes.inputs import Inputs
from ft_recipes.mechanics import Mechanics
from ft_recipes.objective import Objective
from ft_recipes.placement import Placement
from ft_recipes.preparation import build_trainable, materialise
from ft_recipes.recipes import Recipe
from ft_recipes.setup import Setup


@dataclass(frozen=True)
class Assembly:
    setup: Setup
    objective: Objective

    @classmethod
    def of(
        cls,
        recipe: Recipe,
        config: Config,
        architecture: ft_models.ModelConfig,
        dtype: torch.dtype,
        placement: Placement,
        *,
        inputs: Inputs | None = None,
        steps: int | None = None,
        most_frozen_blocks: int | None = None,
    ) -> "Assembly":
        model = build_trainable(architecture, config, dtype)
        setup = Setup(config, inputs, model, placement, steps, most_blocks=most_frozen_blocks)
        return cls(setup, recipe.load()(setup))

    def frozen_weights(self) -> list[ft_models.Weights]:
        """Those of the models beside the one that trains, downloaded if need be."""
        return [
            ft_models.Weights(ft_models.model_folder(frozen.name), ft_models.build_model(frozen.architecture))
            for frozen in self.setup.frozen
        ]

    def load(
        self, weights: list[ft_models.Weights] | None, mechanics: Mechanics, scratch_dir: Path | None
    ) -> None:
        """`weights` has the trained model's, then `frozen_weights`. A trace passes None, and gets no values."""
        setup = self.setup
        self.objective.compile = mechanics.compile
        own = dataclasses.replace(
            mechanics, stream_weights=mechanics.stream_weights and setup.config.lora is not None
        )
        materialise(
            setup.model, weights[0] if weights else None, setup.config, own, setup.placement, scratch_dir
        )
        forward_only = dataclasses.replace(mechanics, checkpointed_blocks=0, offloading=False)
        for number, frozen in enumerate(setup.frozen, 1):
            source = weights[number] if weights else None
            materialise(frozen.model, source, setup.config, forward_only, setup.placement, scratch_dir)
