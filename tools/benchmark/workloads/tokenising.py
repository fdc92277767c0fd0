"""Time and memory to tokenise 50,000 and 500,000 Alpaca rows, and to start again from the cache.

The rows of an Alpaca file are repeated, each with its number added so that no two are equal. Every
measurement has a process of its own. Times are those of `load_data`; the peak is the whole process's.
"""

import argparse
import json
import os
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

from tools.benchmark.harness.machine import describe_hardware
from tools.benchmark.harness.options import MODEL


class Start(NamedTuple):
    max_seq_len: int = 4096
    packed: bool = False


class Figures(NamedTuple):
    seconds: float
    tokens: int
    peak_before_bytes: int
    peak_bytes: int


# In this order: the first fills the cache that the others find.
STARTS = {
    "first": Start(),
    "second": Start(),
    "second, packed": Start(packed=True),
    "second, max_seq_len=256": Start(max_seq_len=256),
}


def write_numbered_rows(alpaca: Path, count: int, path: Path) -> None:
    rows = json.loads(alpaca.read_bytes())
    with path.open("w", encoding="utf-8") as file:
        for number, row in enumerate(islice(cycle(rows), count)):
            print(json.dumps(row | {"instruction": f"{number}. {row['instruction']}"}), file=file)


def peak_bytes() -> int:
    """Unlike ru_maxrss, VmHWM is not inherited from the parent."""
    return int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024


def measure(model: str, path: Path, start: Start) -> Figures:
    from ft_models import load_tokenizer, model_folder
    from ft_recipes.data import DatasetConfig, load_data

    tokenizer = load_tokenizer(model_folder(model, weights=False))
    config = DatasetConfig(path=str(path), packed=start.packed)
    before, began = peak_bytes(), time.perf_counter()
    train, _ = load_data(
        [config], [], tokenizer=tokenizer, max_seq_len=start.max_seq_len, val_fraction=None, seed=0
    )
    return Figures(time.perf_counter() - began, train.tokens, before, peak_bytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a JSON list of instruction, input, output")
    parser.add_argument("--rows", type=int, nargs="+", default=[50_000, 500_000])
    parser.add_argument("--model", default=MODEL)
    arguments = parser.parse_args()

    print(f"{describe_hardware()}.\n")
    print("| Rows | Start | Tokens | Seconds | Peak GB before | Peak GB |\n|--:|---|--:|--:|--:|--:|")
    for count in arguments.rows:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["FT_CACHE_DIR"] = folder
            path = Path(folder, "rows.jsonl")
            write_numbered_rows(arguments.data, count, path)
            for name, start in STARTS.items():
                with ProcessPoolExecutor(1, get_context("spawn")) as process:
                    figures = process.submit(measure, arguments.model, path, start).result()
                print(
                    f"| {count:,} | {name} | {figures.tokens:,} | {figures.seconds:.2f} "
                    f"| {figures.peak_before_bytes / 1e9:.2f} | {figures.peak_bytes / 1e9:.2f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
