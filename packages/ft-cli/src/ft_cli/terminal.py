"""Results go to stdout, progress and warnings to stderr, and users' text stays text on both."""

import io
import logging
import re
import sys

from rich.console import Console

from ft_recipes import masked_text


class _Commentary(Console):
    def on_broken_pipe(self) -> None:
        """Ctrl-C ends a `tee` before it ends the run, which still has a checkpoint to write."""
        self.quiet = True


out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = _Commentary(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)

_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def write_utf8() -> None:
    """Windows gives a file or a pipe its local code page, which lacks most characters."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and not stream.isatty():
            stream.reconfigure(encoding="utf-8", errors=stream.errors)


def plain(text: object) -> str:
    """With control characters spelt out, so that none reaches the terminal."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), str(text))


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warns = record.levelno >= logging.WARNING
        err.print(
            ("Warning: " if warns else "") + plain(masked_text(record.getMessage())),
            style="yellow" if warns else None,
        )


_handler = _Handler()


def show_logs() -> None:
    for package in ("ft_distributed", "ft_kernels", "ft_models", "ft_recipes"):
        logger = logging.getLogger(package)
        logger.setLevel(logging.INFO)
        logger.addHandler(_handler)


def silence() -> None:
    """For every process of a distributed run but the first."""
    out.quiet = err.quiet = True
