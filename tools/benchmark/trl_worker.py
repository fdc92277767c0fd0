"""One TRL fine-tune on the CPU, which leaves summary.json and metrics.jsonl with the same keys as ft's."""

import argparse
import json
import re
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import PreTrainedTokenizerFast, TrainerCallback, set_seed
from trl import SFTConfig, SFTTrainer


class StepRecorder(TrainerCallback):  # type: ignore[misc]
    """Times the steps alone, where the trainer's own clock also covers setting up and logging."""

    def __init__(self, metrics: Path) -> None:
        self._metrics = metrics
        self.steps: list[dict[str, Any]] = []
        self._started = 0.0
        self._tokens = 0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._started = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.steps.append({"step": len(self.steps) + 1, "seconds": time.perf_counter() - self._started})

    def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        if "loss" in logs:
            # TRL's count is a running total that leaves out padding.
            total = int(logs["num_tokens"])
            self.steps[-1].update(loss=logs["loss"], tokens=total - self._tokens)
            self._tokens = total
            with self._metrics.open("a") as file:
                file.write(json.dumps(self.steps[-1]) + "\n")


def tokenize(path: Path, tokenizer: Any) -> Any:
    """Labels the answer and the token that ends it. Left to itself, TRL also trains on the separator."""
    rows = []
    for line in path.read_text().splitlines():
        row = json.loads(line)
        turns = [{"role": "user", "content": row["input"]}, {"role": "assistant", "content": row["output"]}]
        ids = tokenizer.apply_chat_template(turns, return_dict=False)
        start = len(tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True, return_dict=False))
        end = ids.index(tokenizer.eos_token_id, start) + 1
        labels = [token if start <= index < end else -100 for index, token in enumerate(ids)]
        rows.append({"input_ids": ids, "labels": labels})
    return Dataset.from_list(rows)


def held_out_loss(trainer: Any, rows: Any) -> float:
    """The mean over target tokens, where `trainer.evaluate` gives a mean of batch means."""
    total, count = 0.0, 0
    trainer.model.eval()
    for row in rows:
        with torch.no_grad():
            logits = trainer.model(input_ids=torch.tensor([row["input_ids"]])).logits[0, :-1]
        labels = torch.tensor(row["labels"][1:])
        total += torch.nn.functional.cross_entropy(logits.float(), labels, reduction="sum").item()
        count += int((labels != -100).sum())
    return total / count


def peak_resident_bytes() -> int:
    # Not ru_maxrss, which a child inherits from its parent.
    (kibibytes,) = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--train", type=Path, required=True, help="JSONL with input and output")
    parser.add_argument("--val", type=Path)
    parser.add_argument("--output-dir", type=Path, required=True)
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--accumulation", type=int, default=1)
    parser.add_argument("--lr", type=float, default=3e-4)
    for flag in ("--full", "--bf16", "--checkpointing", "--padding-free", "--shuffle"):
        parser.add_argument(flag, action="store_true")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    set_seed(0)
    args.output_dir.mkdir(exist_ok=True)
    config = SFTConfig(
        output_dir=str(args.output_dir),
        use_cpu=True,
        # Weights in bf16 with no autocast: faster and leaner than bf16=True.
        model_init_kwargs={"dtype": "bfloat16" if args.bf16 else "float32"},
        bf16=False,
        per_device_train_batch_size=args.batch_size,
        gradient_accumulation_steps=args.accumulation,
        activation_checkpointing=args.checkpointing,
        padding_free=args.padding_free,
        max_length=None,
        num_train_epochs=1,
        train_sampling_strategy="random" if args.shuffle else "sequential",
        optim="adamw_torch_fused",
        learning_rate=args.lr,
        lr_scheduler_type="constant",
        max_grad_norm=0.0,
        seed=0,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    lora = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    # AutoTokenizer replaces SmolLM2's pre-tokenizer with GPT-2's, so it gives other ids than tokenizer.json.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(args.model)
    recorder = StepRecorder(args.output_dir / "metrics.jsonl")
    trainer = SFTTrainer(
        args.model,
        args=config,
        train_dataset=tokenize(args.train, tokenizer),
        processing_class=tokenizer,
        peft_config=None if args.full else lora,
        callbacks=[recorder],
    )

    summary: dict[str, Any] = {}
    if args.val:
        summary["val_loss_before"] = held_out_loss(trainer, tokenize(args.val, tokenizer))
    trainer.train()
    if args.val:
        summary["val_loss"] = held_out_loss(trainer, tokenize(args.val, tokenizer))
    # ft's peak covers saving its result, so this one does too.
    trainer.save_model()

    tokens = sum(step["tokens"] for step in recorder.steps)
    seconds = sum(step["seconds"] for step in recorder.steps)
    summary.update(
        steps=len(recorder.steps),
        tokens=tokens,
        train_seconds=seconds,
        tokens_per_s=tokens / seconds,
        peak_memory_bytes=peak_resident_bytes(),
    )
    (args.output_dir / "summary.json").write_text(json.dumps(summary))


if __name__ == "__main__":
    main()
