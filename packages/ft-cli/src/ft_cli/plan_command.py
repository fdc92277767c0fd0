"""`ft plan`."""

import dataclasses
import json
from typing import TYPE_CHECKING

import click

import ft_recipes
from ft_cli.collection import without_collection
from ft_cli.options import as_json, takes_config
from ft_cli.terminal import out
from ft_recipes import gib

if TYPE_CHECKING:
    from ft_recipes import Plan

_BAR_WIDTH = 30
_LIMITS = {
    "memory": "",
    "context": ", capped by the model's context length",
    "tracing": " or more, as no longer ones are traced through transformers",
}


@click.command()
@takes_config
@click.option(
    "--nproc_per_node",
    "--nproc-per-node",
    "each",
    type=click.IntRange(1),
    default=1,
    help="Processes on each machine.",
)
@click.option("--nnodes", type=click.IntRange(1), default=1, help="Machines in the run.")
@click.option(
    "--longest-row/--no-longest-row",
    "longest",
    default=None,
    help="Find the longest row that fits, which takes seconds. The default is to do so under memory_budget=.",
)
@as_json
def plan(
    recipe: str,
    config: str | None,
    overrides: tuple[str, ...],
    each: int,
    nnodes: int,
    longest: bool | None,
    as_json: bool,
) -> None:
    """Predict the peak memory, and the settings that `auto` would choose.

    It needs only the model's config.json. For another machine, name its card, as in device=T4, 4090, A100
    or H100, or give device=cuda and memory_budget=.
    """
    with without_collection():
        result = _plan(recipe, config, overrides, each, nnodes, longest)
    if as_json:
        click.echo(json.dumps(dataclasses.asdict(result)))
    else:
        _show(result)
        if longest is None and result.longest_row_limit is None:
            out.print("--longest-row finds the longest row that would fit.")


def _plan(
    recipe: str, config: str | None, overrides: tuple[str, ...], each: int, nnodes: int, longest: bool | None
) -> "Plan":
    settings = ft_recipes.load_config(recipe, config, overrides, needs_data=False)
    imagine = None
    if ft_recipes.find_recipe(recipe).distributed:
        import ft_distributed

        imagine = ft_distributed.Sharded.imagined
    if longest is None:
        longest = settings.memory_budget is not None
    return ft_recipes.plan(
        recipe, settings, processes_per_node=each, nodes=nnodes, imagine=imagine, find_longest_row=longest
    )


def _show(result: "Plan") -> None:
    device = (result.assumed and result.assumed.card) or result.device
    where = device if result.processes == 1 else f"each of {result.processes} {device} processes"
    out.print(
        f"Predicted peak on {where}: {gib(result.peak_memory_bytes)} of {gib(result.budget_bytes)}",
        style="bold",
    )
    for kind, size in result.breakdown.items():
        out.print(
            f"  {kind:<12}{gib(size):>11}  {'#' * round(_BAR_WIDTH * size / result.peak_memory_bytes)}".rstrip()
        )
    out.print("Settings", style="bold")
    for key, value in result.settings.items():
        if value is not None:
            out.print(f"  {key}={json.dumps(value)}")
    for note in result.notes:
        out.print(note)
    _show_longest_row(result)


def _show_longest_row(result: "Plan") -> None:
    if result.longest_row_limit is None:
        return
    out.print(
        f"Longest row that fits: {result.longest_row_tokens:,} tokens{_LIMITS[result.longest_row_limit]}",
        style="bold",
    )
    for key, value in (result.longest_row_settings or {}).items():
        if value:
            out.print(f"  {key}={json.dumps(value)}")
