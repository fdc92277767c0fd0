"""Everything about a run that is known, and checked, before any weights load."""

import dataclasses
import functools
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

import ft_memory
import ft_models
from ft_recipes.added_tokens import starting_weights, train_added_rows
from ft_recipes.assembly import Assembly
from ft_recipes.config import Config
from ft_recipes.config.rates import with_rate
from ft_recipes.config.rules import check_rules
from ft_recipes.data import Dataset
from ft_recipes.draft import Draft
from ft_recipes.dtypes import NAMES, stored_dtype
from ft_recipes.errors import InputError
from ft_recipes.inputs import Inputs, read_inputs, untrained_ids
from ft_recipes.loggers import check_loggers
from ft_recipes.loop import Loop
from ft_recipes.mechanics import Mechanics, advise, choose_device, choose_optimizer
from ft_recipes.paths import user_path
from ft_recipes.placement import OneDevice, Placement, Placer
from ft_recipes.planning.auto import resolve
from ft_recipes.planning.recovery import recover
from ft_recipes.planning.workload import Workload
from ft_recipes.profiling.tracing import check_traced_steps
from ft_recipes.recipes import find_recipe, require_one_process
from ft_recipes.schedule import Schedule
from ft_recipes.storage.checkpoint import UNTRAINED_TOKENS, Checkpoint, newest
from ft_recipes.storage.run_folder import RunFolder

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    config: Config
    placement: Placement
    inputs: Inputs
    schedule: Schedule
    source: Path
    weights: list[ft_models.Weights]
    """The trained model's, then a teacher's."""
    assembly: Assembly
    optimizer: ft_memory.OptimizerChoice
    workload: Workload
    mechanics: Mechanics

    @classmethod
    def of(
        cls,
        name: str,
        config: Config,
        place: Placer | None,
        progress: Callable[[int], None] | None,
        reshape: Callable[[Dataset], Dataset] | None,
    ) -> "Job":
        recipe = find_recipe(name)
        check_rules(recipe, config)
        config = with_rate(recipe, config)
        check_loggers(config)
        placement = _place(name, config, place)
        optimizer = choose_optimizer(config, placement.device)
        if config.output_dir is not None and placement.rank == 0:
            RunFolder(user_path(config.output_dir), config).check()
        earlier = None
        if config.resume_from_checkpoint and config.output_dir is not None:
            earlier = newest(user_path(config.output_dir) / "checkpoints")
        inputs = read_inputs(config, progress, pairs=recipe.pairs)
        if reshape:
            inputs = dataclasses.replace(inputs, train=reshape(inputs.train))
        architecture, schedule = (
            inputs.architecture,
            Schedule(config, len(inputs.train), placement.world_size),
        )
        check_traced_steps(config.profiler, schedule.steps)

        source = ft_models.model_folder(config.model)
        weights = starting_weights(source, inputs.tokenizer)
        if config.lora:
            inputs = _with_untrained_tokens(inputs, weights, earlier)
        if earlier and config.dtype == "auto":
            # What `auto` makes of an fp16 checkpoint depends on the device.
            before = getattr(torch, earlier.settings["dtype"])
            if weights.dtype == torch.float16 and before != stored_dtype(
                config, weights.dtype, placement.device, True
            ):
                config = config.model_copy(update={"dtype": NAMES[before]})
        draft = Draft.of(recipe, config, architecture, weights.dtype, placement, inputs, schedule)
        assembly, workload = draft.assembly, draft.workload
        try:
            optimizer.check(assembly.setup.model.parameters())
        except ValueError as error:
            raise InputError(f"optimizer: {error}.") from None

        mechanics = resolve(recipe, assembly, architecture, draft.mechanics, workload)
        advise(config, architecture, mechanics, workload)
        every_weights = [weights, *assembly.frozen_weights()]
        return cls(
            config,
            placement,
            inputs,
            schedule,
            source,
            every_weights,
            assembly,
            optimizer,
            workload,
            mechanics,
        )

    def load(self, checkpoint: Checkpoint | None, scratch_dir: Path) -> Loop:
        model, placement, objective = self.assembly.setup.model, self.placement, self.assembly.objective
        self.assembly.load(self.weights, self.mechanics, scratch_dir)
        # Waits for the slowest loader with more patience than training's collectives have.
        placement.exchange(None)
        for loaded in self.assembly.models:
            if isinstance(loaded, ft_models.ForeignLM):
                logger.info("%s", loaded.check_paths())
        optimizer = self.optimizer.build(model.named_parameters())
        leaner = functools.partial(recover, longest_row=self.workload.longest_row, scratch_dir=scratch_dir)
        loop = Loop(model, optimizer, objective, placement, self.config, self.mechanics, leaner)
        objective.prepare(loop)
        if checkpoint:
            checkpoint.load_weights(model, placement)
            checkpoint.load_optimizer(optimizer)
            placement.exchange(None)
        return loop


def _with_untrained_tokens(inputs: Inputs, weights: ft_models.Weights, earlier: Checkpoint | None) -> Inputs:
    """A run that goes on trains what it trained before."""
    ids = tuple(earlier.settings.get(UNTRAINED_TOKENS) or ()) if earlier else untrained_ids(inputs, weights)
    if not ids:
        return inputs
    names = ", ".join(inputs.tokenizer.decode([index]) for index in ids)
    try:
        train_added_rows(ft_models.build_model(inputs.architecture), ids)
    except InputError:
        raise InputError(
            f"The chat template uses {names}, which this model was never trained on, and its rows for them "
            "cannot train beside adapters. Start from the model's Instruct version, or use a full recipe."
        ) from None
    logger.info("The model was never trained on %s, so their rows train beside the adapters.", names)
    return dataclasses.replace(inputs, untrained_ids=ids)


def _place(recipe: str, config: Config, place: Placer | None) -> Placement:
    device = choose_device(config.device)
    if config.fsdp is None:
        processes = int(os.environ.get("WORLD_SIZE") or os.environ.get("SLURM_STEP_NUM_TASKS") or 1)
        require_one_process(recipe, processes)
        return OneDevice(device)
    if place is None:
        raise InputError(f"{recipe} needs a placement. Pass place=ft_distributed.Sharded.")
    try:
        return place(str(device), sharding=config.fsdp.sharding, cpu_offload=config.fsdp.cpu_offload)
    except ValueError as error:
        raise InputError(str(error)) from None
