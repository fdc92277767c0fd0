"""From a run's inputs to its mechanics: the steps that running, checking and planning share."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

import ft_models
from ft_recipes.assembly import Assembly
from ft_recipes.config import Config
from ft_recipes.dtypes import stored_dtype
from ft_recipes.inputs import Inputs
from ft_recipes.mechanics import Mechanics, choose_mechanics
from ft_recipes.placement import Placement
from ft_recipes.planning.workload import Workload
from ft_recipes.recipes import Recipe
from ft_recipes.schedule import Schedule


class Machine(NamedTuple):
    device: torch.device
    processes: int
    here: bool = True
    """Whether this machine has the device."""


@dataclass(frozen=True)
class Draft:
    """A run on the meta device."""

    assembly: Assembly
    workload: Workload
    mechanics: Mechanics
    """With every `auto` switch off."""

    @classmethod
    def of(
        cls,
        recipe: Recipe,
        config: Config,
        architecture: ft_models.Architecture,
        stored: torch.dtype,
        placement: Placement,
        inputs: Inputs | None = None,
        schedule: Schedule | None = None,
        *,
        planned_for: Machine | None = None,
    ) -> "Draft":
        """`stored` is the checkpoint's dtype. Without `inputs` and `schedule`, rows are as long as they may be.

        A plan is for a machine other than `placement`, and shows the recipe no data.
        """
        device, processes, here = planned_for or Machine(placement.device, placement.world_size)
        assembly = Assembly.of(
            *(recipe, config, architecture, stored_dtype(config, stored, device, here), placement),
            inputs=None if planned_for else inputs,
            schedule=None if planned_for else schedule,
        )
        if inputs and schedule:
            workload = Workload.of(config, inputs.train, schedule, assembly.objective, processes)
            workload = workload.validating(inputs.val)
        else:
            length = min(config.max_seq_len, architecture.max_position_embeddings)
            workload = Workload.of_full_rows(config, length, assembly.objective, processes)
        mechanics = choose_mechanics(
            config, architecture, stored, device, workload, blocks=assembly.blocks, here=here
        )
        return cls(assembly, workload, mechanics)
