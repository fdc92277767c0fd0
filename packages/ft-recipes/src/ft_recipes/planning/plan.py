"""A run's predicted memory and settings, from config.json alone, for this machine or another."""

import contextlib
from dataclasses import dataclass, replace
from typing import Any

import torch

from ft_recipes.config import Config
from ft_recipes.config.loading import NO_DATA
from ft_recipes.config.rules import check_rules
from ft_recipes.draft import Draft, Machine
from ft_recipes.errors import DoesNotFit, InputError
from ft_recipes.inputs import read_architecture, read_inputs
from ft_recipes.mechanics import choose_device, optimizer_choice
from ft_recipes.placement import OneDevice
from ft_recipes.planning.answer import Untraceable, answer, tracing
from ft_recipes.planning.auto import may_compile
from ft_recipes.planning.budget import free_for_run, host_share, resident_bytes
from ft_recipes.planning.longest_row import Limit, LongestRow, longest_row
from ft_recipes.planning.question import Imagine, Question
from ft_recipes.recipes import find_recipe, require_one_process
from ft_recipes.schedule import Schedule
from ft_recipes.sizes import gib

_TRACED_ON = OneDevice(torch.device("cpu"))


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
    longest_row_tokens: int | None = None
    """The longest that would fit, where `longest_row` is this run's. None unless it was asked for."""
    longest_row_settings: dict[str, Any] | None = None
    longest_row_limit: Limit | None = None


def plan(
    recipe: str,
    config: Config,
    *,
    processes_per_node: int = 1,
    nodes: int = 1,
    imagine: Imagine | None = None,
    find_longest_row: bool = False,
) -> Plan:
    """Raises DoesNotFit, or another InputError. A distributed recipe needs `ft_distributed.Sharded.imagined`.

    It traces in this process, so call it while no other thread uses torch. `find_longest_row` takes some
    seconds more.
    """
    question = ask(recipe, config, processes_per_node, nodes, imagine)
    if not find_longest_row:
        return plan_of(question)
    try:
        result = plan_of(question)
    except DoesNotFit as error:
        with contextlib.suppress(Untraceable):
            if found := _longest_row(question):
                advice = f"The longest row that fits is max_seq_len={found.tokens}."
                raise DoesNotFit(f"{error}\n{advice}") from None
        raise
    try:
        found = _longest_row(question)
    except Untraceable as error:
        return replace(result, notes=(*result.notes, f"The search for the longest row failed. {error}"))
    if found is None:  # The data has fewer or shorter rows than the search tries.
        return replace(result, longest_row_tokens=0, longest_row_limit="memory")
    return replace(
        result,
        longest_row_tokens=found.tokens,
        longest_row_settings={"max_seq_len": found.tokens, **found.choice.mechanics.settings()},
        longest_row_limit=found.limit,
    )


def _longest_row(question: Question) -> LongestRow | None:
    recipe, architecture, workload = question.recipe, question.architecture, question.workload
    device, here = _device(question.config)
    machine = Machine(device, workload.processes, here)

    def draft_of(config: Config) -> Draft:
        return Draft.of(recipe, config, architecture, architecture.dtype, _TRACED_ON, planned_for=machine)

    def with_rows(length: int) -> Question:
        config = question.config.model_copy(update={"max_seq_len": length})
        draft = draft_of(config)
        return replace(question, config=config, mechanics=draft.mechanics, workload=draft.workload)

    with tracing(question):
        teachers = [frozen.architecture for frozen in draft_of(question.config).assembly.setup.frozen]
        context = min(each.max_position_embeddings for each in (architecture, *teachers))
        return longest_row(with_rows, architecture, context, workload.longest_row)


def plan_of(question: Question) -> Plan:
    choice, workload = answer(question), question.workload
    longest = workload.longest_row // workload.documents_per_row
    notes = {
        f"No data was given, so every row is taken to have {longest:,} tokens.": _without_data(
            question.config
        ),
        f"Streaming and offloading take {gib(choice.host_bytes)} of the host's memory.": choice.host_bytes,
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
    if not recipe.distributed:
        require_one_process(name, processes)
    if recipe.distributed and imagine is None:
        raise InputError(f"{name} needs imagine=ft_distributed.Sharded.imagined.")
    device, here = _device(config)
    optimizer_choice(config)
    inputs = None if _without_data(config) else read_inputs(config, pairs=recipe.pairs)
    architecture = inputs.architecture if inputs else read_architecture(config)
    schedule = Schedule(config, len(inputs.train), processes) if inputs else None
    draft = Draft.of(
        *(recipe, config, architecture, architecture.dtype, _TRACED_ON, inputs, schedule),
        planned_for=Machine(device, processes, here),
    )
    sharding = config.fsdp.sharding if config.fsdp else "none"
    return Question(
        recipe,
        config,
        architecture,
        draft.mechanics,
        blocks=draft.assembly.blocks,
        workload=draft.workload,
        device_type=device.type,
        budget=config.budget_bytes or free_for_run(device, processes_per_node),
        resident=resident_bytes(),
        may_compile=may_compile(config, architecture, device if here else None),
        shards={"none": 1, "hybrid": processes_per_node}.get(sharding, processes),
        host_free=host_share(processes_per_node) if here else None,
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
