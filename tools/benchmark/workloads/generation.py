"""Greedy generation with SmolLM2-135M-Instruct: ft against transformers' generate, with and without an adapter.

The candidates take turns in one process, and each is given its fastest turn. The time covers the prompt too.
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import ft_models
import ft_peft
from ft_recipes.build.dtypes import DTYPES
from ft_recipes.inference.conversation import Sampling, Speaker
from ft_recipes.results.result import find_result
from tools.benchmark.harness.machine import describe_hardware, versions
from tools.benchmark.harness.options import MODEL, benchmark_parser, save_json

PROMPT = "Write a long story about a lighthouse keeper who finds a message in a bottle."
# What each one computes in, and whether it has an adapter.
CANDIDATES = {
    "ft-fp32": ("fp32", False),
    "transformers-fp32": ("fp32", False),
    "ft-bf16": ("bf16", False),
    "transformers-bf16": ("bf16", False),
    "ft-lora-fp32": ("fp32", True),
    "peft-fp32": ("fp32", True),
}
RATIOS = (
    ("ft-fp32", "transformers-fp32"),
    ("ft-bf16", "transformers-bf16"),
    ("ft-fp32", "transformers-bf16"),
    ("ft-lora-fp32", "peft-fp32"),
)

Generate = Callable[[list[int], int], list[int]]


def with_ft(folder: Path, dtype: str, adapter: Path | None) -> Generate:
    """What `ft generate` runs, the decoding to text included."""
    speaker = Speaker(find_result(adapter or folder), device="cpu", compute_dtype=dtype)

    def generate(prompt: list[int], tokens: int) -> list[int]:
        reply = speaker.reply(prompt, Sampling(max_new_tokens=tokens))
        list(reply)
        return reply.ids

    return generate


def with_transformers(folder: Path, dtype: str, adapter: Path | None) -> Generate:
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=DTYPES[dtype])
    if adapter:
        model = PeftModel.from_pretrained(model, adapter)

    def generate(prompt: list[int], tokens: int) -> list[int]:
        ids = torch.tensor([prompt])
        output = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, do_sample=False
        )
        return output[0, len(prompt) :].tolist()

    return generate


def write_adapter(base: Path, folder: Path) -> Path:
    """Rank 8 on every projection, and too slight to end the story early."""
    model = ft_models.load_model(base)
    ft_peft.add_lora(model)
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=1e-3)
    ft_peft.save_adapter(model, folder, base_model=str(base))
    return folder


def main() -> None:
    parser = benchmark_parser(__doc__, CANDIDATES)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    folder = ft_models.model_folder(MODEL)
    prompt = ft_models.load_tokenizer(folder).encode_prompt([{"role": "user", "content": PROMPT}])
    candidates = {}
    with tempfile.TemporaryDirectory() as scratch:
        adapter = write_adapter(folder, Path(scratch))
        for name in args.only:
            dtype, adapted = CANDIDATES[name]
            load = with_ft if name.startswith("ft-") else with_transformers
            candidates[name] = load(folder, dtype, adapter if adapted else None)
            candidates[name](prompt, 2)

    speeds, outputs = dict.fromkeys(candidates, 0.0), {}
    for _ in range(args.turns):
        for name, generate in candidates.items():
            started = time.perf_counter()
            outputs[name] = generate(prompt, args.tokens)
            speeds[name] = max(speeds[name], len(outputs[name]) / (time.perf_counter() - started))
    if len(set(map(len, outputs.values()))) > 1:
        raise SystemExit("A candidate stopped early, so the ratios do not hold. Lower --tokens.")

    print(f"## Generation: {args.tokens} tokens after a prompt of {len(prompt)}\n")
    print(f"{describe_hardware()}; {', '.join(f'{name} {number}' for name, number in versions().items())}.\n")
    print("| Candidate | Tokens/s |\n|---|--:|")
    print("".join(f"| {name} | {speed:.1f} |\n" for name, speed in speeds.items()))
    for ours, theirs in RATIOS:
        if ours in speeds and theirs in speeds:
            same = "the same" if outputs[ours] == outputs[theirs] else "other"
            print(
                f"- Tokens/s, {ours} over {theirs}: {speeds[ours] / speeds[theirs]:.2f}×, with {same} tokens"
            )
    record = {"hardware": describe_hardware(), "versions": versions(), "tokens_per_s": speeds}
    save_json(args.json, record)


if __name__ == "__main__":
    main()
