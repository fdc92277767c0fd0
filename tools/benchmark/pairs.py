"""Preference pairs for the benchmarks."""

import json
from pathlib import Path
from typing import Any

_ROLES = {"system": "system", "human": "user", "gpt": "assistant"}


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
