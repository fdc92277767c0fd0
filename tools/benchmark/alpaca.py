"""Speed and memory of ft and of TRL + PEFT on the first 64 rows of an Alpaca file, 4 rows a step."""

import itertools
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path

from tools.benchmark.machine import has_native_bf16
from tools.benchmark.options import benchmark_parser
from tools.benchmark.report import SPEED_AND_MEMORY, compare, publish, require_same_tokens
from tools.benchmark.rows import write_rows
from tools.benchmark.runs import Run, ft_command, trl_command
from tools.benchmark.turns import run_in_turns

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS, STEP_ROWS = 64, 4
LORA = ["lora.rank=8", "lora.alpha=16", "lora.targets=all"]
FT = {
    "ft-lora": ["lora-single", *LORA],
    "ft-qlora": ["lora-single", *LORA, "lora.quantize_base=nf4"],
    "ft-full": ["full-single"],
}
TRL = {
    "trl-lora-4": ["--batch-size=4"],
    "trl-lora-4-padding-free": ["--batch-size=4", "--padding-free"],
    "trl-lora-1x4": ["--accumulation=4"],
    "trl-lora-1x4-checkpointing": ["--accumulation=4", "--checkpointing"],
    "trl-full-1x4": ["--accumulation=4", "--full", "--lr=2e-5"],
}


def trl_candidates(native_bf16: bool) -> dict[str, list[str]]:
    # Emulated bf16 is over ten times slower than fp32, so nobody would choose it.
    in_bf16 = {f"{name}-bf16": [*arguments, "--bf16"] for name, arguments in TRL.items()}
    return TRL | in_bf16 if native_bf16 else TRL


def group_of(name: str) -> str:
    """Those of one group take turns. TRL at batch 4 needs too much memory to wait beside the others."""
    if name.startswith("trl-lora-4"):
        return name
    return "full" if "full" in name else "adapters"


def read_rows(path: Path) -> list[dict[str, str]]:
    return [
        {"input": "\n\n".join(filter(None, [row["instruction"], row["input"]])), "output": row["output"]}
        for row in json.loads(path.read_text())[:ROWS]
    ]


def ratios(runs: Mapping[str, Run]) -> dict[str, float]:
    return (
        compare(runs, "ft-lora", *(name for name in runs if name.startswith("trl-lora")))
        | compare(runs, "ft-qlora", "ft-lora")
        | compare(runs, "ft-full", *(name for name in runs if name.startswith("trl-full")))
    )


def main() -> None:
    trl = trl_candidates(has_native_bf16())
    parser = benchmark_parser(__doc__, FT | trl)
    parser.add_argument("--data", type=Path, required=True, help="a JSON list of instruction, input, output")
    args = parser.parse_args()

    runs: dict[str, Run] = {}
    with tempfile.TemporaryDirectory() as folder:
        train = write_rows(Path(folder, "train.jsonl"), read_rows(args.data))
        settings = [f"model={MODEL}", f"dataset.path={train}", f"batch_size={STEP_ROWS}", "shuffle=false"]
        commands = {name: ft_command(*arguments, *settings) for name, arguments in FT.items()} | {
            name: trl_command(*arguments, f"--model={MODEL}", f"--train={train}")
            for name, arguments in trl.items()
        }
        for _, group in itertools.groupby(sorted(args.only, key=group_of), key=group_of):
            runs |= run_in_turns({name: commands[name] for name in group}, ROWS // STEP_ROWS)
    publish(f"{MODEL} on {ROWS} Alpaca rows", runs, SPEED_AND_MEMORY, ratios(runs), args.json)
    require_same_tokens(runs)


if __name__ == "__main__":
    main()
