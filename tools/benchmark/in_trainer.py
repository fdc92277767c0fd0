"""What ft-peft and ft-memory gain over PEFT inside a transformers Trainer, on Alpaca rows; 4 rows a step."""

import tempfile
from pathlib import Path

from tools.benchmark.alpaca import MODEL, STEP_ROWS, read_rows
from tools.benchmark.options import benchmark_parser
from tools.benchmark.report import SPEED_AND_MEMORY, compare, publish, require_same_tokens
from tools.benchmark.rows import write_rows
from tools.benchmark.runs import Command
from tools.benchmark.turns import run_in_turns

CANDIDATES = {
    "peft": ["peft"],
    "ft": ["ft"],
    "peft-checkpointing": ["peft", "--checkpointing"],
    "ft-checkpointing": ["ft", "--checkpointing"],
}


def worker(*arguments: str) -> Command:
    return lambda folder: ["tools.benchmark.trainer_worker", *arguments, f"--output-dir={folder}"]


def main() -> None:
    parser = benchmark_parser(__doc__, CANDIDATES)
    parser.add_argument("--data", type=Path, required=True, help="a JSON list of instruction, input, output")
    parser.add_argument("--steps", type=int, default=3, choices=range(1, 17), metavar="1..16")
    parser.add_argument("--model", default=MODEL)
    args = parser.parse_args()

    rows = read_rows(args.data)[: args.steps * STEP_ROWS]
    with tempfile.TemporaryDirectory() as folder:
        train = write_rows(Path(folder, "train.jsonl"), rows)
        settings = [f"--model={args.model}", f"--train={train}", f"--accumulation={STEP_ROWS}"]
        runs = run_in_turns({name: worker(*CANDIDATES[name], *settings) for name in args.only}, args.steps)
    ratios = compare(runs, "ft", "peft") | compare(runs, "ft-checkpointing", "peft-checkpointing")
    publish(f"{args.model} in a Trainer, {len(rows)} Alpaca rows", runs, SPEED_AND_MEMORY, ratios, args.json)
    require_same_tokens(runs)


if __name__ == "__main__":
    main()
