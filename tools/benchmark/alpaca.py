"""ft against TRL + PEFT and torchtune: SmolLM2-135M on the first 64 rows of an Alpaca file, 4 rows a step."""

import argparse
import json
import tempfile
from pathlib import Path

from tools.benchmark.contest import Contest, Workload
from tools.benchmark.options import MODEL
from tools.benchmark.rows import write_rows

ROWS, STEP_ROWS = 64, 4


def add_data_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, required=True, help="a JSON list of instruction, input, output")


def read_rows(path: Path, count: int | None = ROWS) -> list[dict[str, str]]:
    return [
        {"input": "\n\n".join(filter(None, [row["instruction"], row["input"]])), "output": row["output"]}
        for row in json.loads(path.read_text())[:count]
    ]


def main() -> None:
    contest = Contest(__doc__, step_rows=STEP_ROWS, steps=ROWS // STEP_ROWS)
    add_data_option(contest.parser)
    args = contest.parser.parse_args()

    rows = read_rows(args.data, args.steps * STEP_ROWS)
    with tempfile.TemporaryDirectory() as folder:
        train = write_rows(Path(folder, "train.jsonl"), rows)
        contest.run(Workload(f"{MODEL} on {len(rows)} Alpaca rows", MODEL, train), args)


if __name__ == "__main__":
    main()
