"""A recipe's models and objective: put together and checked on the meta device, then loaded."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import torch

import ft_memory
import ft_models
from ft_recipes.config import Config
from ft_recipes.inputs import Inputs
from ft_recipes.mechanics import Mechanics
from ft_recipes.objective import Objective
from ft_recipes.placement import Placement
from ft_recipes.preparation import apply_techniques, build_trainable, materialise, widen_trained
from ft_recipes.recipes import Recipe
from ft_recipes.schedule import Schedule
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
        architecture: ft_models.Architecture,
        dtype: torch.dtype,
        placement: Placement,
        *,
        inputs: Inputs | None = None,
        schedule: Schedule | None = None,
        most_frozen_blocks: int | None = None,
    ) -> "Assembly":
        size = architecture.vocab_size
        added = list(range(size - len(config.added_tokens), size))
        if inputs:
            added = [*inputs.tokenizer.added_tokens, *inputs.untrained_ids]
        model = build_trainable(architecture, config, dtype, added)
        setup = Setup(config, inputs, model, placement, schedule, most_blocks=most_frozen_blocks)
        objective = recipe.load()(setup)
        widen_trained(model)  # A recipe may have released more weights.
        return cls(setup, objective)

    def frozen_weights(self) -> list[ft_models.Weights]:
        """Those of the models beside the one that trains, downloaded if need be."""
        return [
            ft_models.Weights(ft_models.model_folder(frozen.name), ft_models.build_model(frozen.architecture))
            for frozen in self.setup.frozen
        ]

    def transform(self, mechanics: Mechanics, scratch_dir: Path | None) -> None:
        self.objective.compile = mechanics.compile
        if mechanics.compile:
            torch.compiler.set_stance("default")  # An earlier run may have fallen back to eager code.
        for model, own in self._models(mechanics):
            apply_techniques(model, self.setup.config, own, self.setup.placement, scratch_dir)

    def allocate(self) -> None:
        """Memory without values, which is all that a trace needs."""
        for model in self.models:
            ft_models.allocate(model, self.setup.placement.storage)

    def load(self, weights: list[ft_models.Weights], mechanics: Mechanics, scratch_dir: Path) -> None:
        """`weights` has the trained model's, then `frozen_weights`."""
        self.transform(mechanics, scratch_dir)
        for (model, own), source in zip(self._models(mechanics), weights, strict=True):
            materialise(model, source, self.setup.config, own, self.setup.placement, scratch_dir)

    @property
    def blocks(self) -> int:
        return len(ft_memory.find_blocks(self.setup.model))

    @property
    def models(self) -> list[ft_models.Model]:
        return [self.setup.model, *(frozen.model for frozen in self.setup.frozen)]

    def _models(self, mechanics: Mechanics) -> list[tuple[ft_models.Model, Mechanics]]:
        """Each with the mechanics that apply to it."""
        streams = mechanics.stream_weights and self.setup.config.lora is not None
        forward_only = dataclasses.replace(mechanics, checkpointed_blocks=0, offloading=False)
        trained, *frozen = self.models
        return [
            (trained, dataclasses.replace(mechanics, stream_weights=streams)),
            *((m, forward_only) for m in frozen),
        ]
