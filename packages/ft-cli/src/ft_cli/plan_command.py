"""`ft plan`."""

import contextlib
import dataclasses
import gc
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

import ft_recipes
from ft_cli.options import as_json, takes_config
from ft_cli.terminal import out
from ft_recipes.sizes import gib

if TYPE_CHECKING:
    from ft_recipes import Plan

_BAR_WIDTH = 30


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
@as_json
def plan(
    recipe: str, config: str | None, overrides: tuple[str, ...], each: int, nnodes: int, as_json: bool
) -> None:
    """Predict the peak memory, and the settings that `auto` would choose.

    It needs only the model's config.json. For another machine, give device= and memory_budget=.
    """
    with _without_collection():
        result = _plan(recipe, config, overrides, each, nnodes)
    if as_json:
        click.echo(json.dumps(dataclasses.asdict(result)))
    else:
        _show(result)


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Most of the time goes to imports, and a third of that to searching them for garbage."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _plan(recipe: str, config: str | None, overrides: tuple[str, ...], each: int, nnodes: int) -> "Plan":
    settings = ft_recipes.load_config(recipe, config, overrides, needs_data=False)
    imagine = None
    if ft_recipes.find_recipe(recipe).distributed:
        import ft_distributed

        imagine = ft_distributed.Sharded.imagined
    return ft_recipes.plan(recipe, settings, processes_per_node=each, nodes=nnodes, imagine=imagine)


def _show(result: "Plan") -> None:
    where = (
        result.device if result.processes == 1 else f"each of {result.processes} {result.device} processes"
    )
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
