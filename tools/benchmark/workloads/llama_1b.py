"""ft against TRL + PEFT and torchtune: random weights shaped as Llama 3.2 1B, one row of random text a step."""

import json
import tempfile
from pathlib import Path

from tools.benchmark.harness.options import positive
from tools.benchmark.harness.random_model import write_random_model
from tools.benchmark.harness.rows import write_text_rows
from tools.benchmark.peers.comparison import Comparison, Workload

NAME = "Llama-3.2-1B-Instruct"


def main() -> None:
    comparison = Comparison(__doc__, step_rows=1, steps=3, large=True)
    parser = comparison.parser
    parser.add_argument("--configs", type=Path, required=True, help=f"holds {NAME}/config.json")
    parser.add_argument("--work-dir", type=Path, help="keeps the weights (2.5 GB) for reuse")
    parser.add_argument("--row-tokens", type=positive, default=512, help="512 by default")
    args = parser.parse_args()

    config = json.loads((args.configs / NAME / "config.json").read_text())
    with tempfile.TemporaryDirectory() as folder:
        model = write_random_model(config, Path(args.work_dir or folder, NAME).resolve())
        train = write_text_rows(Path(folder, "train.jsonl"), [args.row_tokens] * args.steps)
        title = f"Random weights shaped as {NAME}, on {args.steps} rows of {args.row_tokens:,} tokens"
        comparison.run(Workload(title, str(model), train), args)


if __name__ == "__main__":
    main()
