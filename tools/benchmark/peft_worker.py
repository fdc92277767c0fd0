"""LoRA with transformers + PEFT in a bare loop, which leaves summary.json and metrics.jsonl with ft's keys.

Everything is bf16 with no autocast, adapters included, which is faster than their default. Nothing is compiled.
"""

import argparse
import json
import time
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

import ft_memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--train", type=Path, required=True, help="JSONL with texts of equal length")
    parser.add_argument("--output-dir", type=Path, required=True)
    parser.add_argument("--device", required=True)
    parser.add_argument("--batch-size", type=int, required=True)
    parser.add_argument("--rank", type=int, required=True)
    args = parser.parse_args()

    tokenizer = PreTrainedTokenizerFast.from_pretrained(args.model)
    texts = [json.loads(line)["text"] for line in args.train.read_text().splitlines()]
    rows = torch.tensor([[*ids, tokenizer.eos_token_id] for ids in tokenizer(texts)["input_ids"]])
    base = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16, device_map=args.device)
    lora = LoraConfig(r=args.rank, lora_alpha=2 * args.rank, target_modules="all-linear")
    model = get_peft_model(base, lora, autocast_adapter_dtype=False).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=3e-4, weight_decay=0.0, fused=True)

    steps = []
    for step, ids in enumerate(rows.to(args.device).split(args.batch_size), 1):
        started = time.perf_counter()
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        line = {"step": step, "loss": loss.item(), "tokens": ids.numel()}
        steps.append(line | {"seconds": time.perf_counter() - started})
    args.output_dir.mkdir(exist_ok=True)
    (args.output_dir / "metrics.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in steps))
    summary = {"tokens": rows.numel(), "peak_memory_bytes": ft_memory.peak_memory_bytes(args.device)}
    (args.output_dir / "summary.json").write_text(json.dumps(summary))


if __name__ == "__main__":
    main()
