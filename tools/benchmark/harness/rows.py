"""Writes and reads the training files that candidates read."""

import json
import random
import string
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any


def write_rows(path: Path, rows: Iterable[Mapping[str, Any]]) -> Path:
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def read_jsonl(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_text_rows(path: Path, lengths: Iterable[int]) -> Path:
    """Random text for a byte tokenizer: each row has its length in tokens once BOS and EOS are added."""
    draw = random.Random(0)
    texts = ("".join(draw.choices(string.ascii_lowercase, k=length - 2)) for length in lengths)
    return write_rows(path, ({"text": text} for text in texts))
