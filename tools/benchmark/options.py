"""The command-line options that every benchmark has."""

import argparse
from collections.abc import Collection
from pathlib import Path


def benchmark_parser(description: str | None, candidates: Collection[str]) -> argparse.ArgumentParser:
    """A parser with `--json`, and with `--only`, which defaults to all the candidates."""

    def names(text: str) -> list[str]:
        chosen = text.split(",")
        if unknown := [name for name in chosen if name not in candidates]:
            raise argparse.ArgumentTypeError(f"no {', '.join(unknown)}; choose from {', '.join(candidates)}")
        return chosen

    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--only", type=names, default=list(candidates), metavar="NAME,...", help=", ".join(candidates)
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every figure to this file")
    return parser
