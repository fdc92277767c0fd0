"""What checksums cost a run: those of the base model, the token cache and the checkpoints, against its whole time."""

import os
import tempfile
import time
from pathlib import Path

import ft_models
from ft_recipes.storage.checkpoint import checksums
from ft_recipes.storage.identity import identity
from tools.benchmark.harness.options import MODEL, benchmark_parser, save_json
from tools.benchmark.harness.public_data import ALPACA_STEP_ROWS, add_alpaca_option, read_alpaca
from tools.benchmark.harness.rows import write_rows
from tools.benchmark.harness.runs import finish, ft_command, start

RECIPES = ("lora-single", "full-single")


def measure(recipe: str, rows: Path, scratch: Path) -> dict[str, float]:
    """The checksums are taken again after the run, one after another, though a run overlaps some with training."""
    run, cache, source = scratch / "run", scratch / "cache", ft_models.model_folder(MODEL)
    command = ft_command(recipe, f"model={MODEL}", f"dataset.path={rows}", f"batch_size={ALPACA_STEP_ROWS}")
    started = time.perf_counter()
    finish(start(command, run, {"FT_CACHE_DIR": str(cache)}), run)
    seconds = {"run": time.perf_counter() - started}

    weights = ft_models.Weights(source, ft_models.build_model(ft_models.read_config(source)))
    os.environ["FT_CACHE_DIR"] = str(scratch / "empty")
    for name, work in {
        "base model": lambda: identity(weights),
        "token cache": lambda: checksums([file for file in cache.glob("tokens/*/*") if file.is_file()]),
        "checkpoint": lambda: checksums(list(run.glob("checkpoints/*/*.safetensors"))),
    }.items():
        started = time.perf_counter()
        work()
        seconds[name] = time.perf_counter() - started
    return seconds


def main() -> None:
    parser = benchmark_parser(__doc__, RECIPES)
    add_alpaca_option(parser)
    args = parser.parse_args()

    figures = {}
    print(
        "| Recipe | Run, s | Base model, s | Token cache, s | Checkpoint, s | Share |\n|---|--:|--:|--:|--:|--:|"
    )
    for recipe in args.only:
        with tempfile.TemporaryDirectory() as folder:
            rows = write_rows(Path(folder, "train.jsonl"), read_alpaca(args.data))
            figures[recipe] = measure(recipe, rows, Path(folder))
        run, *parts = figures[recipe].values()
        cells = " | ".join(f"{part:.3f}" for part in parts)
        print(f"| {recipe} | {run:.1f} | {cells} | {sum(parts) / run:.2%} |")
    save_json(args.json, figures)


if __name__ == "__main__":
    main()
