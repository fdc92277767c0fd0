"""How the peak memory of one LoRA step grows with its row, on a small random Llama with a wide MLP.

Every run checkpoints its activations. The fixed part is the peak with a row of 16 tokens, and growth is linear
if the memory above it is level per token. `ft plan` is treated in the same way, with its own fixed part.
"""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from tools.benchmark.harness.options import benchmark_parser, positive, save_json
from tools.benchmark.harness.random_model import write_random_model
from tools.benchmark.harness.report import print_table
from tools.benchmark.harness.rows import write_text_rows
from tools.benchmark.harness.runs import plan_ft, run_ft
from tools.benchmark.harness.shapes import llama

SHAPE = llama(width=128, inner=4096, blocks=2, heads=2, key_heads=1, vocabulary=512, tied=True)
SHORT_ROW = 16
LENGTHS = (1600, 4000, 8000, 16000)


def peaks(model: Path, tokens: int, overrides: list[str]) -> dict[str, int]:
    rows = write_text_rows(model.with_name(f"{tokens}.jsonl"), [tokens])
    data = [f"model={model}", f"dataset.path={rows}", "batch_size=1", f"max_seq_len={tokens}"]
    arguments = ["lora-single", *data, "enable_activation_checkpointing=true", *overrides]
    run = run_ft(*arguments)
    if (len(run.steps), run.tokens) != (1, tokens):
        raise SystemExit(f"Expected {tokens} tokens in one step, but got {run.summary}")
    return {"measured": run.peak_bytes, "planned": plan_ft(*arguments, "device=cpu")["peak_memory_bytes"]}


def growth_cells(by_length: Mapping[int, Mapping[str, int]], tokens: int) -> list[str]:
    """Measured and then planned: the peak in MiB, and the KiB a token above the fixed part."""
    cells = []
    for kind, peak in by_length[tokens].items():
        above, more_tokens = peak - by_length[SHORT_ROW][kind], tokens - SHORT_ROW
        cells += [f"{peak / 2**20:,.0f}", f"{above / more_tokens / 2**10:.1f}" if more_tokens else ""]
    return cells


def main() -> None:
    parser = benchmark_parser(__doc__, ["default", "changed"])
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="the settings of `changed`")
    parser.add_argument(
        "--lengths", type=lambda text: list(map(positive, text.split(","))), default=LENGTHS, metavar="N,..."
    )
    args = parser.parse_args()
    settings = {"default": [], "changed": args.overrides}
    names = [name for name in args.only if name == "default" or args.overrides]
    if not names:
        parser.error("`changed` needs at least one key=value")
    if args.overrides and "changed" not in names:
        parser.error("key=value settings are for `changed`, which --only leaves out")
    if min(args.lengths) <= SHORT_ROW:
        parser.error(f"--lengths must be above the {SHORT_ROW} tokens that show the fixed part")

    lengths = [SHORT_ROW, *args.lengths]
    with tempfile.TemporaryDirectory() as folder:
        model = write_random_model(SHAPE | {"max_position_embeddings": max(lengths)}, Path(folder, "model"))
        results = {name: {n: peaks(model, n, settings[name]) for n in lengths} for name in names}

    headings = ["Tokens"]
    for name in names:
        label = " ".join(settings[name]) or name
        headings += [f"{label}: peak MiB", "KiB a token", "Planned MiB", "Planned KiB a token"]
    cells = {f"{n:,}": [cell for name in names for cell in growth_cells(results[name], n)] for n in lengths}
    print_table("Long context: one LoRA step with checkpointing", headings, cells, {})
    save_json(args.json, {"overrides": args.overrides, "peaks": results})


if __name__ == "__main__":
    main()
