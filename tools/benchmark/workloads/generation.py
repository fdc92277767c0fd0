"""Greedy generation with SmolLM2-135M-Instruct on GSM8K's questions: ft against transformers and llama.cpp.

The candidates take turns, and each is given its fastest turn. The time covers the prompts too.
"""

import contextlib
import shutil
import sys
import tempfile
import time
from pathlib import Path

import torch

import ft_models
import ft_peft
from tools.benchmark.harness.machine import describe_hardware, has_native_bf16, versions
from tools.benchmark.harness.options import MODEL, benchmark_parser, positive, save_json
from tools.benchmark.harness.rows import read_jsonl
from tools.benchmark.peers.generators import Generate, with_ft, with_transformers
from tools.benchmark.peers.llama_server import llama_server

_PEER_DTYPES = ("fp32", "bf16") if has_native_bf16() else ("fp32",)
# A peer's name ends in its dtype and, for transformers, its batch size.
CANDIDATES = [
    *("ft-auto", "ft-fp32", "ft-lora-auto", "llama.cpp-f16", f"peft-{_PEER_DTYPES[-1]}-64"),
    *(f"transformers-{dtype}-{size}" for dtype in _PEER_DTYPES for size in (32, 64)),
]
PEERS = {
    "ft-auto": ("transformers", "llama.cpp"),
    "ft-fp32": ("transformers-fp32",),
    "ft-lora-auto": ("peft",),
}


def write_adapter(base: Path, folder: Path) -> Path:
    """Rank 8 on every projection."""
    model = ft_models.load_model(base)
    ft_peft.add_lora(model)
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=1e-3)
    ft_peft.save_adapter(model, folder, base_model=str(base))
    return folder


def load(
    name: str, folder: Path, adapter: Path, slots: int, context: int, stack: contextlib.ExitStack
) -> Generate:
    library, *settings = name.split("-")
    if library == "ft":
        return with_ft(adapter if "lora" in settings else folder, settings[-1])
    if library == "llama.cpp":
        return stack.enter_context(llama_server(folder, slots, context))
    return with_transformers(folder, settings[0], int(settings[1]), adapter if library == "peft" else None)


def main() -> None:
    parser = benchmark_parser(__doc__, CANDIDATES)
    parser.add_argument("--data", type=Path, required=True, help="GSM8K's test.jsonl")
    parser.add_argument("--prompts", type=positive, default=64, help="64 by default; 1 measures one stream")
    parser.add_argument("--tokens", type=positive, default=64, help="new tokens for each, 64 by default")
    parser.add_argument("--turns", type=positive, default=2)
    args = parser.parse_args()
    if "llama.cpp-f16" in args.only and not shutil.which("llama-server"):
        print("llama-server is not on the PATH, so llama.cpp is left out.", file=sys.stderr)
        args.only.remove("llama.cpp-f16")
    folder = ft_models.model_folder(MODEL)
    tokenizer, rows = ft_models.load_tokenizer(folder), read_jsonl(args.data)[: args.prompts]
    prompts = [tokenizer.encode_prompt([{"role": "user", "content": row["question"]}]) for row in rows]
    speeds, outputs, room = dict.fromkeys(args.only, 0.0), {}, max(map(len, prompts)) + args.tokens + 1
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        adapter = write_adapter(folder, Path(scratch))
        candidates = {name: load(name, folder, adapter, len(prompts), room, stack) for name in args.only}
        for generate in candidates.values():
            generate(prompts[:2], 2)
        for name, generate in [*candidates.items()] * args.turns:
            started = time.perf_counter()
            outputs[name] = generate(prompts, args.tokens)
            speeds[name] = max(speeds[name], len(prompts) * args.tokens / (time.perf_counter() - started))
            if list(map(len, outputs[name])) != [args.tokens] * len(prompts):
                raise SystemExit(f"{name} did not write {args.tokens} tokens for each prompt.")

    print(
        f"## Generation: {args.tokens} tokens after {len(prompts)} prompts ({sum(map(len, prompts)):,} tokens)\n"
    )
    print(f"{describe_hardware()}; {', '.join(f'{name} {number}' for name, number in versions().items())}.\n")
    print("| Candidate | New tokens/s |\n|---|--:|")
    print("".join(f"| {name} | {speed:.1f} |\n" for name, speed in speeds.items()))
    for ours, peer in ((ours, peer) for ours, peers in PEERS.items() if ours in speeds for peer in peers):
        if best := max(
            (name for name in speeds if name.startswith(peer)), key=speeds.__getitem__, default=None
        ):
            same = sum(one == other for one, other in zip(outputs[ours], outputs[best], strict=True))
            print(f"- {ours} over {best}: {speeds[ours] / speeds[best]:.2f}×; {same} answers are the same")
    save_json(args.json, {"hardware": describe_hardware(), "versions": versions(), "tokens_per_s": speeds})


if __name__ == "__main__":
    main()
