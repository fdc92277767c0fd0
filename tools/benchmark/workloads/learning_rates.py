"""The held-out loss after a short run of several recipes, at several learning rates. All else is the default."""

import tempfile
from pathlib import Path

import ft_recipes
from tools.benchmark.harness.options import MODEL, benchmark_parser, save_json
from tools.benchmark.harness.public_data import read_alpaca, read_pairs
from tools.benchmark.harness.rows import write_rows

ROWS, HELD_OUT_ROWS, ROW_CHARACTERS = 48, 24, 500
PAIRS, HELD_OUT_PAIRS, PAIR_CHARACTERS = 16, 12, 1200
# The recipe, its settings, and the rates to try.
RUNS = {
    "full": ("full-single", [], (2e-5, 1e-4, 3e-4)),
    "lora": ("lora-single", [], (2e-5, 3e-4, 1e-3)),
    "dpo-full": ("dpo-single", ["lora=null", "batch_size=4"], (1e-6, 2e-5)),
    "dpo-lora": ("dpo-single", ["batch_size=4"], (5e-5, 3e-4)),
    "sgd-full": ("full-single", ["optimizer.name=sgd"], (2e-3, 2e-2)),
    "sgd-lora": ("lora-single", ["optimizer.name=sgd"], (3e-2, 3e-1)),
    "qat": ("qat-single", [], (2e-5,)),
}


def data_settings(data: Path, folder: Path, pairs: bool) -> list[str]:
    """The first short rows train, and the next are held out."""
    if pairs:
        rows = read_pairs(data / "preferences.json", PAIR_CHARACTERS)
    else:
        every = read_alpaca(data / "alpaca.json", None)
        rows = [row for row in every if len(row["input"] + row["output"]) <= ROW_CHARACTERS]
    count, held_out = (PAIRS, HELD_OUT_PAIRS) if pairs else (ROWS, HELD_OUT_ROWS)
    return [
        f"dataset.path={write_rows(folder / 'train.jsonl', rows[:count])}",
        f"dataset_val.path={write_rows(folder / 'val.jsonl', rows[count : count + held_out])}",
    ]


def main() -> None:
    parser = benchmark_parser(__doc__, RUNS)
    parser.add_argument(
        "--data", type=Path, required=True, help="a folder with alpaca.json and preferences.json"
    )
    parser.add_argument("--rates", type=float, nargs="+", help="instead of each candidate's own")
    args = parser.parse_args()

    figures = []
    print("| Run | Rate | Held-out loss before | After | Last training loss |\n|---|--:|--:|--:|--:|")
    for name in args.only:
        recipe, settings, rates = RUNS[name]
        for rate in args.rates or rates:
            with tempfile.TemporaryDirectory() as folder:
                data = data_settings(args.data, Path(folder), pairs=recipe == "dpo-single")
                common = [f"model={MODEL}", "device=cpu", "report_samples=0", f"output_dir={folder}/run"]
                overrides = [*common, *data, *settings, f"optimizer.lr={rate}"]
                run = ft_recipes.Run(recipe, ft_recipes.load_config(recipe, None, overrides))
                *_, last = run.train()
            assert run.summary is not None
            before, after = run.summary["val_loss_before"], run.summary["val_loss"]
            figures.append({"run": name, "rate": rate, "before": before, "after": after, "last": last.loss})
            print(f"| {name} | {rate:g} | {before:.3f} | {after:.3f} | {last.loss:.3f} |", flush=True)
    save_json(args.json, figures)


if __name__ == "__main__":
    main()
