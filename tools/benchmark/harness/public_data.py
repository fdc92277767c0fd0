"""Reads the public datasets that the benchmarks train on: Alpaca, E2E and preference pairs."""

import argparse
import csv
import json
from pathlib import Path
from typing import Any

ALPACA_ROWS, ALPACA_STEP_ROWS = 64, 4
# Neighbouring E2E rows describe the same restaurant, so take every twentieth and hold out the end of the file.
_E2E_STRIDE, _E2E_FIRST_HELD_OUT = 20, 3840
_ROLES = {"system": "system", "human": "user", "gpt": "assistant"}


def add_alpaca_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, required=True, help="a JSON list of instruction, input, output")


def read_alpaca(path: Path, count: int | None = ALPACA_ROWS) -> list[dict[str, str]]:
    """The first rows that have an answer. ft skips the others, and the peers would train on them."""
    return [
        {"input": "\n\n".join(filter(None, [row["instruction"], row["input"]])), "output": row["output"]}
        for row in json.loads(path.read_text(encoding="utf-8"))
        if row["output"].strip()
    ][:count]


def split_e2e(path: Path) -> tuple[list[dict[str, str]], list[dict[str, str]]]:
    """The rows to train on, and the rows to hold out."""
    with path.open(newline="", encoding="utf-8") as file:
        rows = [{"input": row["mr"], "output": row["ref"]} for row in csv.DictReader(file)]
    return rows[:_E2E_FIRST_HELD_OUT:_E2E_STRIDE], rows[_E2E_FIRST_HELD_OUT::_E2E_STRIDE]


def read_pairs(path: Path, most_characters: int) -> list[dict[str, Any]]:
    """In file order, the ShareGPT pairs whose two whole conversations have at most that many characters."""

    def turns(*messages: dict[str, str]) -> list[dict[str, str]]:
        return [{"role": _ROLES[message["from"]], "content": message["value"]} for message in messages]

    def size(pair: dict[str, Any]) -> int:
        return sum(len(turn["content"]) for turn in 2 * pair["prompt"] + pair["chosen"] + pair["rejected"])

    pairs = (
        {
            "prompt": turns(*row["conversations"]),
            "chosen": turns(row["chosen"]),
            "rejected": turns(row["rejected"]),
        }
        for row in json.loads(path.read_text(encoding="utf-8"))
    )
    return [pair for pair in pairs if size(pair) <= most_characters and pair["chosen"] != pair["rejected"]]
