"""ft against TRL + PEFT and torchtune: SmolLM2-135M on the first 64 rows of an Alpaca file, 4 rows a step."""

import tempfile
from pathlib import Path

from tools.benchmark.harness.options import MODEL
from tools.benchmark.harness.public_data import ALPACA_ROWS, ALPACA_STEP_ROWS, add_alpaca_option, read_alpaca
from tools.benchmark.harness.rows import write_rows
from tools.benchmark.peers.comparison import Comparison, Workload


def main() -> None:
    comparison = Comparison(__doc__, step_rows=ALPACA_STEP_ROWS, steps=ALPACA_ROWS // ALPACA_STEP_ROWS)
    add_alpaca_option(comparison.parser)
    args = comparison.parser.parse_args()

    rows = read_alpaca(args.data, args.steps * ALPACA_STEP_ROWS)
    with tempfile.TemporaryDirectory() as folder:
        train = write_rows(Path(folder, "train.jsonl"), rows)
        comparison.run(Workload(f"{MODEL} on {len(rows)} Alpaca rows", MODEL, train), args)


if __name__ == "__main__":
    main()
