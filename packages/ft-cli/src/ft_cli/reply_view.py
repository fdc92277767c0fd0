"""Showing replies as they are written: one by itself, or the base's and the tuned model's side by side."""

import itertools
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

from rich import box
from rich.live import Live
from rich.table import Table
from rich.text import Text

from ft_cli.terminal import err, out, plain

if TYPE_CHECKING:
    from ft_recipes.inference import Reply


def show_replies(replies: Mapping[str, "Reply"], *, titled: bool = False) -> None:
    titled = titled or len(replies) > 1
    if len(replies) > 1 and out.is_terminal:
        _side_by_side(replies)
    else:
        # In a file or a pipe, columns would break the text's lines.
        for number, (title, reply) in enumerate(replies.items()):
            if titled:
                _write(("\n" if number else "") + f"{title.capitalize()}:\n")
            try:
                for piece in reply:
                    _write(_inert(piece))
            finally:
                _write("\n")
    for title, reply in replies.items():
        if reply.cut:
            whose = f"The {title} reply" if titled else "The reply"
            err.print(f"{whose} was cut at {len(reply.ids):,} tokens; see --max-new-tokens.", style="dim")


def _side_by_side(replies: Mapping[str, "Reply"]) -> None:
    def columns() -> Table:
        table = Table(box=box.MINIMAL, expand=True, show_edge=False)
        for title in replies:
            table.add_column(title.capitalize(), ratio=1, overflow="fold")
        table.add_row(*(Text(_inert(reply.text)) for reply in replies.values()))
        return table

    try:
        with Live(console=out, get_renderable=columns, transient=True, auto_refresh=False) as live:
            for _ in itertools.zip_longest(*replies.values()):
                live.refresh()
    finally:
        out.print(columns(), soft_wrap=False)


def _inert(text: str) -> str:
    """Tabs stay, since code has them."""
    spelt = "\t".join(map(plain, text.split("\t")))
    return spelt.encode(out.encoding, "backslashreplace").decode(out.encoding)


def _write(text: str) -> None:
    sys.stdout.write(text)
    sys.stdout.flush()
