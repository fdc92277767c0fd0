"""Compile time and time for 100 steps with no compilation, per block, and for the whole model.

Five epochs repeat the same 20 batches of varied lengths. A batch's steady time is its median over the
epochs, and compile time is all the time above that. Uncompiled runs show how much of it is warm-up and noise.
"""

import random
import statistics
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from tools.benchmark.harness.options import benchmark_parser
from tools.benchmark.harness.random_model import write_random_model
from tools.benchmark.harness.report import Columns, publish, require_same_tokens
from tools.benchmark.harness.rows import write_text_rows
from tools.benchmark.harness.runs import Run, run_ft
from tools.benchmark.harness.shapes import llama

CONFIG = llama(width=256, inner=768, blocks=3, heads=4, key_heads=2, vocabulary=2048, tied=False)
EPOCHS, BATCHES, BATCH_SIZE = 5, 20, 2
METHODS = {
    "lora": ["lora-single"],
    "qlora": ["lora-single", "lora.quantize_base=nf4"],
    "full": ["full-single"],
}
WARM = "lora-block-warm"
CANDIDATES = [*(f"{method}-{scope}" for method in METHODS for scope in ("none", "block", "whole")), WARM]


def steady_seconds(step_seconds: Sequence[float], batches: int) -> float:
    """How long the run would have taken with each batch at its median time."""
    repeats = [step_seconds[batch::batches] for batch in range(batches)]
    return sum(statistics.median(times) * len(times) for times in repeats)


def _steady(run: Run) -> float:
    return steady_seconds([step["seconds"] for step in run.steps], BATCHES)


COLUMNS: Columns = {
    "Compile seconds (above steady)": lambda run: f"{run.seconds - _steady(run):.1f}",
    f"Seconds for {EPOCHS * BATCHES} steps": lambda run: f"{run.seconds:.1f}",
    "Steady tokens/s": lambda run: f"{run.tokens / _steady(run):,.0f}",
    "Last loss": lambda run: f"{run.steps[-1]['loss']:.4f}",
}


def measure(name: str, settings: Sequence[str], folder: Path) -> Run:
    method, scope, *_ = name.split("-")
    cache = folder / f"cache-{method}-{scope}"
    if name == WARM and not cache.exists():
        measure("lora-block", settings, folder)
    cache.mkdir(exist_ok=True)
    return run_ft(
        *METHODS[method],
        *settings,
        "compile=false" if scope == "none" else "compile=true",
        # Inductor's precompiled headers lie elsewhere, and are built once for a machine.
        env=dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "FT_CACHE_DIR"), str(cache)),
        module="tools.benchmark.harness.compile_whole_model" if scope == "whole" else "ft_cli",
    )


def ratios(runs: Mapping[str, Run]) -> dict[str, float]:
    pairs = [(name, f"{name.split('-')[0]}-none") for name in runs]
    return {
        f"Steady tokens/s, {name} over {plain}": _steady(runs[plain]) / _steady(runs[name])
        for name, plain in pairs
        if name != plain and plain in runs
    }


def main() -> None:
    args = benchmark_parser(__doc__, CANDIDATES).parse_args()
    lengths = random.Random(0).sample(range(16, 112), BATCHES * BATCH_SIZE)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        settings = [
            f"model={write_random_model(CONFIG, folder / 'model')}",
            f"dataset.path={write_text_rows(folder / 'rows.jsonl', lengths)}",
            f"batch_size={BATCH_SIZE}",
            f"epochs={EPOCHS}",
            "shuffle=false",
        ]
        # In this order the warm run follows the cold one that fills its cache.
        runs = {name: measure(name, settings, folder) for name in CANDIDATES if name in args.only}
    title = f"Compilation: a random Llama, {CONFIG['num_hidden_layers']} blocks {CONFIG['hidden_size']} wide"
    publish(title, runs, COLUMNS, ratios(runs), args.json)
    require_same_tokens(runs)


if __name__ == "__main__":
    main()
