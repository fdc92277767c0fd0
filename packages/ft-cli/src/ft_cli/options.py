"""Arguments that several commands share."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])


def takes_config(command: Command) -> Command:
    """RECIPE [--config NAME|FILE] [KEY=VALUE]..."""
    click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")(command)
    click.option("--config", metavar="NAME|FILE", help="A named config or a YAML file.")(command)
    return click.argument("recipe")(command)


as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
