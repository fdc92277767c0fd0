"""Arguments that several commands share."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from ft_cli import editing

Command = TypeVar("Command", bound=Callable[..., Any])


def takes_config(command: Command) -> Command:
    """RECIPE [--config NAME|FILE] [KEY=VALUE]..."""
    click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...", shell_complete=editing.complete_override)(
        command
    )
    click.option(
        "--config",
        metavar="NAME|FILE",
        help="A named config or a YAML file.",
        shell_complete=editing.complete_config,
    )(command)
    return click.argument("recipe", shell_complete=editing.complete_recipe)(command)


as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
