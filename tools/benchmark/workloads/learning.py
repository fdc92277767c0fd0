"""Held-out loss before and after one LoRA epoch on the E2E restaurant data: ft, ft in plain fp32, and TRL."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from tools.benchmark.harness.options import FT_LORA, MODEL, benchmark_parser
from tools.benchmark.harness.public_data import split_e2e
from tools.benchmark.harness.report import Columns, publish, require_same_tokens
from tools.benchmark.harness.rows import write_rows
from tools.benchmark.harness.runs import Run, run_alone, run_ft
from tools.benchmark.peers.commands import trl_command

LR = 1e-3
BATCH = 8
COLUMNS: Columns = {
    "Steps": lambda run: str(len(run.steps)),
    "Tokens": lambda run: f"{run.tokens:,}",
    "Held-out loss before": lambda run: f"{run.summary['val_loss_before']:.4f}",
    "After": lambda run: f"{run.summary['val_loss']:.4f}",
}


def train_ft(train: Path, val: Path, *more: str) -> Run:
    data = [f"model={MODEL}", f"dataset.path={train}", f"dataset_val.path={val}", f"batch_size={BATCH}"]
    settings = [*FT_LORA, f"optimizer.lr={LR}", "lr_scheduler.name=constant"]
    return run_ft("lora-single", *data, *settings, *more)


def train_trl(train: Path, val: Path) -> Run:
    data = [f"--model={MODEL}", f"--train={train}", f"--val={val}", f"--batch-size={BATCH}"]
    return run_alone(trl_command(*data, f"--lr={LR}", "--shuffle"))


def main() -> None:
    candidates: dict[str, Callable[[Path, Path], Run]] = {
        "ft": train_ft,
        "ft-fp32": lambda train, val: train_ft(train, val, "compute_dtype=fp32", "kernels=false"),
        "trl": train_trl,
    }
    parser = benchmark_parser(__doc__, candidates)
    parser.add_argument("--data", type=Path, required=True, help="the E2E challenge's devset.csv")
    args = parser.parse_args()

    train_rows, val_rows = split_e2e(args.data)
    with tempfile.TemporaryDirectory() as folder:
        train = write_rows(Path(folder, "train.jsonl"), train_rows)
        val = write_rows(Path(folder, "val.jsonl"), val_rows)
        runs = {name: candidates[name](train, val) for name in args.only}
    ratios = {}
    if runs.keys() >= {"ft", "trl"}:
        after = {name: run.summary["val_loss"] for name, run in runs.items()}
        ratios["Held-out loss after, ft over trl"] = after["ft"] / after["trl"]
    title = f"{MODEL} on E2E: {len(train_rows)} rows trained on, {len(val_rows)} held out"
    publish(title, runs, COLUMNS, ratios, args.json)
    require_same_tokens(runs)


if __name__ == "__main__":
    main()
