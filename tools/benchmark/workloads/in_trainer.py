"""What ft-peft and ft-memory gain over PEFT inside a transformers Trainer, on Alpaca rows; 4 rows a step."""

import tempfile
from pathlib import Path

from tools.benchmark.harness.options import MODEL, benchmark_parser
from tools.benchmark.harness.public_data import ALPACA_STEP_ROWS, add_alpaca_option, read_alpaca
from tools.benchmark.harness.report import SPEED_AND_MEMORY, compare, publish, require_same_tokens
from tools.benchmark.harness.rows import write_rows
from tools.benchmark.harness.turns import run_in_turns
from tools.benchmark.peers.commands import peer_command

CANDIDATES = {
    "peft": ["peft"],
    "ft": ["ft"],
    "peft-checkpointing": ["peft", "--checkpointing"],
    "ft-checkpointing": ["ft", "--checkpointing"],
}


def main() -> None:
    parser = benchmark_parser(__doc__, CANDIDATES)
    add_alpaca_option(parser)
    parser.add_argument("--steps", type=int, default=3, choices=range(1, 17), metavar="1..16")
    parser.add_argument("--model", default=MODEL)
    args = parser.parse_args()

    rows = read_alpaca(args.data)[: args.steps * ALPACA_STEP_ROWS]
    with tempfile.TemporaryDirectory() as folder:
        train = write_rows(Path(folder, "train.jsonl"), rows)
        settings = [f"--model={args.model}", f"--train={train}", f"--accumulation={ALPACA_STEP_ROWS}"]
        commands = {
            name: peer_command("transformers_trainer", *CANDIDATES[name], *settings) for name in args.only
        }
        runs = run_in_turns(commands, args.steps)
    ratios = compare(runs, "ft", "peft") | compare(runs, "ft-checkpointing", "peft-checkpointing")
    publish(f"{args.model} in a Trainer, {len(rows)} Alpaca rows", runs, SPEED_AND_MEMORY, ratios, args.json)
    require_same_tokens(runs)


if __name__ == "__main__":
    main()
