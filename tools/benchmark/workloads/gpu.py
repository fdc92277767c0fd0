"""LoRA on one GPU, against transformers + PEFT: bf16, rank 16 on all projections, 2 x 2,048 tokens a step."""

import importlib.util
import math
import re
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tools.benchmark.harness.options import benchmark_parser, save_json
from tools.benchmark.harness.report import require_same_tokens
from tools.benchmark.harness.rows import write_text_rows
from tools.benchmark.harness.runs import ROOT, Command, Run, run_alone
from tools.benchmark.harness.shapes import qwen3

RANK, STEP_ROWS = 16, 2
# Compiling, and the allocator's growth, are over by then.
WARM_UP_STEPS = 3
PAGE = ROOT / "docs" / "performance.md"
TABLE = re.compile(r"(?<=<!-- tools/gpu -->\n).*?(?=<!-- end -->)", re.DOTALL)
NEEDED = (
    "filelock",
    "platformdirs",
    "psutil",
    "pydantic",
    "pytest",
    "rich",
    "transformers",
    "xxhash",
    "yaml",
)


class Shape(NamedTuple):
    config: dict[str, Any]
    row_tokens: int
    steps: int


class Candidate(NamedTuple):
    label: str
    arguments: tuple[str, ...]
    needs: tuple[str, ...] = ()


SHAPES = {
    "Qwen3-0.6B": Shape(qwen3(width=1024, inner=3072, blocks=28, heads=16, tied=True), 2048, 43),
    "Qwen3-8B": Shape(qwen3(width=4096, inner=12288, blocks=36, heads=32, tied=False), 2048, 15),
}
TOY = {"toy": Shape(qwen3(width=64, inner=128, blocks=2, heads=8, tied=True) | {"vocab_size": 272}, 32, 5)}
CANDIDATES = {
    "peft": Candidate("transformers + PEFT", (), ("peft",)),
    "ft": Candidate("ft", ("compile=false", "cuda_graphs=auto")),
    "ft-compile": Candidate("ft, `compile=true`", ("compile=true", "cuda_graphs=auto"), ("triton",)),
    "ft-float8": Candidate(
        "ft, `compile=true float8=true`", ("compile=true", "float8=true"), ("triton", "torchao")
    ),
}


def command(name: str, model: Path, rows: Path, row_tokens: int, device: str) -> Command:
    if name == "peft":
        words = [
            "tools.benchmark.peers.peft_loop",
            f"--model={model}",
            f"--train={rows}",
            f"--device={device}",
        ]
        words += [f"--batch-size={STEP_ROWS}", f"--rank={RANK}"]
        return lambda folder: [*words, f"--output-dir={folder}"]
    keys = [
        *(f"model={model}", f"dataset.path={rows}", "dataset.packed=true", f"max_seq_len={row_tokens}"),
        *(f"batch_size={STEP_ROWS}", f"lora.rank={RANK}", f"lora.alpha={2 * RANK}", "shuffle=false"),
        *("lr_scheduler.name=constant", f"device={device}", *CANDIDATES[name].arguments),
    ]
    return lambda folder: ["ft_cli", "run", "lora-single", *keys, f"output_dir={folder}"]


def ruled_out(name: str, shape: Shape, device: str) -> str | None:
    if missing := [module for module in CANDIDATES[name].needs if not importlib.util.find_spec(module)]:
        return f"{missing[0]} is not installed"
    if name == "ft-float8" and (device == "cpu" or torch.cuda.get_device_capability() < (8, 9)):
        return "the device has no float8"
    if name == "ft-float8" and shape.config["hidden_size"] < 2048:
        return "the model is too narrow to gain from float8"
    return None


def table_rows(shape: str, runs: Mapping[str, Run]) -> list[str]:
    peer, lines = runs.get("peft"), []
    for name, run in runs.items():
        speed, memory = f"{run.rate_after(WARM_UP_STEPS):,.0f}", f"{run.peak_bytes / 2**30:.1f}"
        if peer and run is not peer:
            speed += f" ({run.rate_after(WARM_UP_STEPS) / peer.rate_after(WARM_UP_STEPS):.2f}×)"
            memory += f" ({run.peak_bytes / peer.peak_bytes:.2f}×)"
        warm_up = sum(step["seconds"] for step in run.steps[:WARM_UP_STEPS])
        cells = shape, CANDIDATES[name].label, speed, memory, f"{warm_up:.0f}", f"{run.first_loss:.3f}"
        lines.append(f"| {' | '.join(cells)} |")
    return lines


def table(results: Mapping[str, Mapping[str, Run]], device: str) -> str:
    libraries = [
        name for name in ("torch", "transformers", "peft", "torchao") if importlib.util.find_spec(name)
    ]
    hardware = "CPU" if device == "cpu" else torch.cuda.get_device_name()
    lines = [
        f"{hardware}; Python {sys.version_info.major}.{sys.version_info.minor}, "
        f"{', '.join(f'{name} {version(name)}' for name in libraries)}.\n",
        "| Shape | Candidate | Tokens/s | Peak GiB | Warm-up, s | First loss |\n|---|---|--:|--:|--:|--:|",
        *(line for shape, runs in results.items() for line in table_rows(shape, runs)),
    ]
    return "\n" + "\n".join(lines) + "\n\n"


def measure(title: str, shape: Shape, names: list[str], device: str) -> tuple[dict[str, Run], list[str]]:
    """The runs that finished, and the names of those that failed, as for lack of memory."""
    from tools.benchmark.harness.random_model import write_random_model

    runs, failed = {}, []
    with tempfile.TemporaryDirectory() as folder:
        model = write_random_model(shape.config, Path(folder, "model"))
        rows = write_text_rows(Path(folder, "rows.jsonl"), [shape.row_tokens] * STEP_ROWS * shape.steps)
        for name in names:
            # An empty cache, so that the warm-up holds all of compiling.
            caches = {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/{name}", "FT_CACHE_DIR": f"{folder}/tokens"}
            if reason := ruled_out(name, shape, device):
                print(f"Skipping {name} on {title}: {reason}.", file=sys.stderr)
                continue
            try:
                runs[name] = run_alone(command(name, model, rows, shape.row_tokens, device), caches)
            except SystemExit as error:
                failed.append(f"{name} on {title} ({error})")
            else:
                print(table_rows(title, runs)[-1], file=sys.stderr, flush=True)
    require_same_tokens(runs)
    losses = {name: run.first_loss for name, run in runs.items()}
    if losses and not all(math.isclose(loss, min(losses.values()), rel_tol=0.01) for loss in losses.values()):
        failed.append(f"the first losses on {title}, which differ ({losses})")
    return runs, failed


def main() -> None:
    parser = benchmark_parser(__doc__, CANDIDATES)
    parser.add_argument("--shape", action="append", choices=SHAPES, help="only this one")
    parser.add_argument("--rehearse", action="store_true", help="a toy model on the CPU; writes nothing")
    parser.add_argument("--check", action="store_true", help="only check that it can run")
    args = parser.parse_args()
    if missing := [module for module in NEEDED if not importlib.util.find_spec(module)]:
        raise SystemExit(
            f"{sys.executable} cannot import {', '.join(missing)}. Install ft's requirements there."
        )
    if not args.rehearse and not torch.cuda.is_available():
        raise SystemExit("torch finds no CUDA device. Add --rehearse to try this on the CPU.")
    if args.check:
        return

    device = "cpu" if args.rehearse else "cuda"
    shapes = TOY if args.rehearse else {title: SHAPES[title] for title in args.shape or SHAPES}
    results, failures = {}, []
    for title, shape in shapes.items():
        results[title], failed = measure(title, shape, args.only, device)
        failures += failed
    print(text := table(results, device))
    save_json(
        args.json,
        {title: {name: asdict(run) for name, run in runs.items()} for title, runs in results.items()},
    )
    if failures:
        raise SystemExit(f"{PAGE.name} is unchanged, as these failed: {'; '.join(failures)}")
    if shapes == SHAPES and args.only == list(CANDIDATES):
        PAGE.write_text(TABLE.sub(lambda _: text, PAGE.read_text()))


if __name__ == "__main__":
    main()
