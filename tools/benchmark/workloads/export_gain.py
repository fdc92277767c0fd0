"""How much of a run's fall in held-out loss each kind of export keeps."""

import functools
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import ft_models
from ft_recipes.inference import evaluate, load_eval_config
from ft_recipes.results.export import export_gguf, export_hf
from ft_recipes.results.result import Result, find_result
from tools.benchmark.harness.options import MODEL, benchmark_parser, positive, save_json
from tools.benchmark.harness.public_data import split_e2e
from tools.benchmark.harness.rows import write_rows
from tools.benchmark.harness.runs import finish, ft_command, start

RUNS = {
    "lora": ("lora-single", "optimizer.lr=1e-4"),
    "qlora": ("lora-single", "optimizer.lr=1e-4", "lora.quantize_base=nf4"),
    "full": ("full-single", "optimizer.lr=1e-5", "dtype=fp32"),
}
QUANTISED = ("q8_0", "q4_0")
EXPORTS = ("nearest bf16", "bf16", "f16", *QUANTISED)


def exported_loss(result: Result, kind: str, val: Path) -> float:
    """The loss of the exported weights, computed in fp32."""
    with tempfile.TemporaryDirectory() as name:
        folder, dtype = Path(name, "model"), "auto"
        if kind == "bf16":
            export_hf(result, folder, dtype="bf16")
        elif kind == "nearest bf16":
            export_hf(result, folder, dtype="fp32")
            dtype = "bf16"  # Loading rounds to the nearest.
        else:
            export_gguf(result, Path(name, "model.gguf"), quantize=kind)
            decoded = AutoModelForCausalLM.from_pretrained(name, gguf_file="model.gguf", dtype=torch.float32)
            ft_models.save_model(decoded, folder, source=result.folder)
            result.tokenizer.save(folder)
        settings = [f"dataset.path={val}", f"dtype={dtype}", "compute_dtype=fp32", "device=cpu"]
        return float(evaluate(find_result(folder), load_eval_config(settings))["loss"])


def main() -> None:
    parser = benchmark_parser(__doc__, RUNS)
    parser.add_argument("--data", type=Path, required=True, help="the E2E challenge's devset.csv")
    parser.add_argument("--steps", type=positive, default=3)
    args = parser.parse_args()

    figures = []
    print("| Run | Export | Before | After | Gain kept |\n|---|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as name:
        train_rows, val_rows = split_e2e(args.data)
        train, val = (
            write_rows(Path(name, "train.jsonl"), train_rows),
            write_rows(Path(name, "val.jsonl"), val_rows),
        )
        data = [f"model={MODEL}", f"dataset.path={train}", f"dataset_val.path={val}", "report_samples=0"]
        settings = [
            "batch_size=4",
            f"max_steps={args.steps}",
            "lr_scheduler.name=constant",
            "compute_dtype=fp32",
        ]
        base_loss = functools.cache(lambda kind: exported_loss(find_result(MODEL), kind, val))
        for run in args.only:
            folder = Path(name, run)
            summary = finish(start(ft_command(*RUNS[run], *data, *settings), folder), folder).summary
            first, last = summary["val_loss_before"], summary["val_loss"]
            # The NF4 base cannot be exported alone, so QLoRA has nothing to compare a quantised file with.
            for kind in ("none", *(each for each in EXPORTS if run != "qlora" or each not in QUANTISED)):
                before = base_loss(kind) if kind in QUANTISED else first
                after = last if kind == "none" else exported_loss(find_result(folder), kind, val)
                kept = (before - after) / (first - last)
                figures.append({"run": run, "export": kind, "before": before, "after": after, "kept": kept})
                print(f"| {run} | {kind} | {before:.4f} | {after:.4f} | {kept:.1%} |", flush=True)
    save_json(args.json, figures)


if __name__ == "__main__":
    main()
