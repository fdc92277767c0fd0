"""A run's predicted memory and settings, from config.json alone, for this machine or another."""

from dataclasses import dataclass
from typing import Any

import torch

from ft_recipes.assembly import Assembly
from ft_recipes.config import Config
from ft_recipes.config.loading import NO_DATA
from ft_recipes.config.rules import check_rules
from ft_recipes.environment import free_host_memory
from ft_recipes.errors import InputError
from ft_recipes.inputs import read_architecture, read_inputs
from ft_recipes.mechanics import choose_device, choose_mechanics, optimizer_choice, stored_dtype
from ft_recipes.placement import OneDevice
from ft_recipes.planning.answer import answer
from ft_recipes.planning.auto import may_compile
from ft_recipes.planning.budget import free_for_run, resident_bytes
from ft_recipes.planning.question import Imagine, Question
from ft_recipes.planning.workload import Workload
from ft_recipes.recipes import find_recipe, refuse_processes
from ft_recipes.schedule import Schedule


@dataclass(frozen=True)
class Plan:
    """A prediction for one process. Nothing in it is measured."""

    peak_memory_bytes: int
    breakdown: dict[str, int]
    settings: dict[str, Any]
    budget_bytes: int
    device: str
    processes: int
    longest_row: int
    notes: tuple[str, ...]
    predicted: bool = True


def plan(
    recipe: str,
    config: Config,
    *,
    processes_per_node: int = 1,
    nodes: int = 1,
    imagine: Imagine | None = None,
) -> Plan:
    """Raises DoesNotFit, or another InputError. A distributed recipe needs `ft_distributed.Sharded.imagined`.

    It traces in this process, so call it while no other thread uses torch.
    """
    return plan_of(ask(recipe, config, processes_per_node, nodes, imagine))


def plan_of(question: Question) -> Plan:
    choice, workload = answer(question), question.workload
    longest = workload.longest_row // workload.documents_per_row
    notes = {
        f"No data was given, so every row is taken to have {longest:,} tokens.": _without_data(
            question.config
        ),
        "Images are not counted.": getattr(question.architecture, "image_tokens", None),
        "The step was traced uncompiled.": choice.mechanics.compile,
        "The optimizer's paged state is not counted, as it can move to the host.": (
            "paged" in question.config.optimizer.name.lower() and question.device_type != "cpu"
        ),
    }
    return Plan(
        *(choice.peak, choice.breakdown, choice.mechanics.settings(), question.budget),
        *(question.device_type, workload.processes, longest),
        notes=tuple(note for note, holds in notes.items() if holds),
    )


def ask(name: str, config: Config, processes_per_node: int, nodes: int, imagine: Imagine | None) -> Question:
    recipe, processes = find_recipe(name), processes_per_node * nodes
    check_rules(recipe, config)
    if processes > 1 and not recipe.distributed:
        raise refuse_processes(name, f"and {processes} were asked for")
    if recipe.distributed and imagine is None:
        raise InputError(f"{name} needs imagine=ft_distributed.Sharded.imagined.")
    device, here = _device(config)
    optimizer_choice(config)
    inputs = None if _without_data(config) else read_inputs(config, pairs=recipe.pairs)
    architecture = inputs.architecture if inputs else read_architecture(config)
    dtype = stored_dtype(config, architecture.dtype)
    assembly = Assembly.of(recipe, config, architecture, dtype, OneDevice(torch.device("cpu")))
    if inputs:
        schedule = Schedule(config, len(inputs.train), processes)
        workload = Workload.of(config, inputs.train, schedule, assembly.objective, processes)
    else:
        length = min(config.max_seq_len, architecture.max_position_embeddings)
        workload = Workload.of_full_rows(config, length, assembly.objective, processes)
    blocks = assembly.blocks
    sharding = config.fsdp.sharding if config.fsdp else "none"
    return Question(
        recipe,
        config,
        architecture,
        choose_mechanics(
            config, architecture, architecture.dtype, device, workload, blocks=blocks, here=here
        ),
        blocks=blocks,
        workload=workload,
        device_type=device.type,
        budget=config.budget_bytes or free_for_run(device, processes_per_node),
        resident=resident_bytes(),
        may_compile=may_compile(config, architecture, device if here else None),
        shards={"none": 1, "hybrid": processes_per_node}.get(sharding, processes),
        host_free=free_host_memory() if here else None,
        imagine=imagine,
    )


def _without_data(config: Config) -> bool:
    return config.train_sets[0].path == NO_DATA


def _device(config: Config) -> tuple[torch.device, bool]:
    """The device, and whether this machine has it."""
    try:
        return choose_device(config.device), True
    except InputError:
        kind = config.device.partition(":")[0]
        if kind not in ("cuda", "xpu", "mps"):
            raise
    if config.memory_budget is None:
        raise InputError(f"This machine has no {config.device}, so say how much it has: memory_budget=24GiB.")
    return torch.device(kind), False
