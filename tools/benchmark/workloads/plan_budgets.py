"""What `auto` chooses at five budgets, against the fastest candidate of `ft profile` that fits each.

The profile finds the rivals. Then they and the `auto` runs take turns, so that all meet the same noise.
"""

import tempfile
from pathlib import Path

import ft_recipes
from ft_recipes import profiling
from tools.benchmark.harness.options import benchmark_parser
from tools.benchmark.harness.random_model import write_random_model
from tools.benchmark.harness.report import publish
from tools.benchmark.harness.rows import write_text_rows
from tools.benchmark.harness.runs import ft_command
from tools.benchmark.harness.shapes import llama
from tools.benchmark.harness.turns import run_in_turns

SHAPE = llama(width=512, inner=1536, blocks=16, heads=8, key_heads=4, vocabulary=4096, tied=True)
ROWS, ROW_TOKENS, STEPS = 4, 256, 5
BUDGETS = ("1500MiB", "1150MiB", "980MiB", "860MiB", "780MiB")
SAVINGS = {
    "plain": [],
    "half": ["checkpointed_blocks=8"],
    "checkpoint": ["enable_activation_checkpointing=true"],
    "offload": ["enable_activation_offloading=true"],
    "stream": ["stream_weights=true"],
}
CANDIDATES = {
    name: [
        f"micro_batch_tokens={name.split('-')[0]}",
        *(s for part in name.split("-")[1:] for s in SAVINGS[part]),
    ]
    for name in (
        *("1024-plain", "1024-half", "1024-checkpoint", "1024-offload", "1024-offload-stream"),
        *("512-plain", "512-checkpoint", "512-offload-stream"),
        *("256-plain", "256-stream", "256-offload-stream", "256-checkpoint-stream"),
    )
}


def main() -> None:
    args = benchmark_parser(__doc__, BUDGETS).parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        settings = [
            f"model={write_random_model(SHAPE, folder / 'model')}",
            f"dataset.path={write_text_rows(folder / 'rows.jsonl', [ROW_TOKENS] * ROWS * STEPS)}",
            f"batch_size={ROWS}",
            "device=cpu",
        ]
        config = ft_recipes.load_config("lora-single", None, settings)
        found = profiling.profile(
            "lora-single", config, folder / "profile", candidates=CANDIDATES, steps=2, warmup_steps=1
        )
        best = {budget: found.fastest(int(budget.removesuffix("MiB")) * 2**20) for budget in args.only}
        rivals = {budget: row.name for budget, row in best.items() if row}
        commands = {budget: [f"memory_budget={budget}"] for budget in args.only}
        commands |= {name: CANDIDATES[name] for name in rivals.values()}
        runs = run_in_turns(
            {name: ft_command("lora-single", *settings, *own) for name, own in commands.items()}, STEPS
        )

    first = next(iter(runs.values()))
    columns = {
        "Steady tokens/s": lambda run: f"{run.rate_after(1):.0f}",
        "Peak MiB": lambda run: f"{run.peak_bytes / 2**20:.0f}",
        "Largest change of a loss": lambda run: (
            f"{max(abs(a['loss'] - b['loss']) for a, b in zip(run.steps, first.steps, strict=True)):.0e}"
        ),
        "Settings": lambda run: ", ".join(
            f"{key}={value}" for key, value in run.summary["settings"].items() if value
        ),
    }
    ratios = {
        f"Steady tokens/s, auto at {budget} over {rival}": runs[budget].rate_after(1)
        / runs[rival].rate_after(1)
        for budget, rival in rivals.items()
    }
    publish(
        f"Budgets: LoRA on a random Llama, {ROWS} × {ROW_TOKENS} tokens a step",
        runs,
        columns,
        ratios,
        args.json,
    )


if __name__ == "__main__":
    main()
