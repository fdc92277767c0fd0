"""What ft-peft and ft-memory gain over PEFT inside a transformers Trainer, on Alpaca rows; 4 rows a step."""

import tempfile
from pathlib import Path

from tools.benchmark.alpaca import STEP_ROWS, add_data_option, read_rows
from tools.benchmark.options import MODEL, benchmark_parser
from tools.benchmark.report import SPEED_AND_MEMORY, compare, publish, require_same_tokens
from tools.benchmark.rows import write_rows
from tools.benchmark.runs import worker_command
from tools.benchmark.turns import run_in_turns

CANDIDATES = {
    "peft": ["peft"],
    "ft": ["ft"],
    "peft-checkpointing": ["peft", "--checkpointing"],
    "ft-checkpointing": ["ft", "--checkpointing"],
}


def main() -> None:
    parser = benchmark_parser(__doc__, CANDIDATES)
    add_data_option(parser)
    parser.add_argument("--steps", type=int, default=3, choices=range(1, 17), metavar="1..16")
    parser.add_argument("--model", default=MODEL)
    args = parser.parse_args()

    rows = read_rows(args.data)[: args.steps * STEP_ROWS]
    with tempfile.TemporaryDirectory() as folder:
        train = write_rows(Path(folder, "train.jsonl"), rows)
        settings = [f"--model={args.model}", f"--train={train}", f"--accumulation={STEP_ROWS}"]
        commands = {
            name: worker_command("trainer_worker", *CANDIDATES[name], *settings) for name in args.only
        }
        runs = run_in_turns(commands, args.steps)
    ratios = compare(runs, "ft", "peft") | compare(runs, "ft-checkpointing", "peft-checkpointing")
    publish(f"{args.model} in a Trainer, {len(rows)} Alpaca rows", runs, SPEED_AND_MEMORY, ratios, args.json)
    require_same_tokens(runs)


if __name__ == "__main__":
    main()
