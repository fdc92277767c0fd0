"""One run of TRL's DPOTrainer with LoRA on the CPU, which leaves the same files as `trl_worker`."""

import argparse
import json
from pathlib import Path
from typing import Any

from datasets import Dataset
from peft import LoraConfig
from transformers import PreTrainedTokenizerFast, set_seed
from trl import DPOConfig, DPOTrainer

from tools.benchmark.trl_worker import StepRecorder, peak_resident_bytes


class TokenizedDPOTrainer(DPOTrainer):  # type: ignore[misc]
    """Takes ids as they are. Left to itself, TRL also scores the separator after each answer."""

    def _prepare_dataset(self, dataset: Any, *_: Any, **__: Any) -> Any:
        return dataset


def tokenize(pair: dict[str, Any], tokenizer: Any) -> dict[str, list[int]]:
    prompt = tokenizer.apply_chat_template(pair["prompt"], add_generation_prompt=True, return_dict=False)
    row = {"prompt_ids": prompt}
    for side in ("chosen", "rejected"):
        answer = tokenizer.apply_chat_template(pair["prompt"] + pair[side], return_dict=False)[len(prompt) :]
        row[f"{side}_ids"] = answer[: answer.index(tokenizer.eos_token_id) + 1]
    return row


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--train", type=Path, required=True, help="JSONL with prompt, chosen and rejected")
    parser.add_argument("--output-dir", type=Path, required=True)
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--accumulation", type=int, default=1)
    parser.add_argument("--lr", type=float, required=True)
    for flag in ("--bf16", "--checkpointing"):
        parser.add_argument(flag, action="store_true")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    set_seed(0)
    args.output_dir.mkdir(exist_ok=True)
    config = DPOConfig(
        output_dir=str(args.output_dir),
        use_cpu=True,
        model_init_kwargs={"dtype": "bfloat16" if args.bf16 else "float32"},
        bf16=False,
        per_device_train_batch_size=args.batch_size,
        gradient_accumulation_steps=args.accumulation,
        activation_checkpointing=args.checkpointing,
        max_length=None,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        optim="adamw_torch_fused",
        learning_rate=args.lr,
        lr_scheduler_type="constant",
        max_grad_norm=0.0,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    tokenizer = PreTrainedTokenizerFast.from_pretrained(args.model)
    rows = [tokenize(json.loads(line), tokenizer) for line in args.train.read_text().splitlines()]
    recorder = StepRecorder(args.output_dir / "metrics.jsonl")
    trainer = TokenizedDPOTrainer(
        args.model,
        args=config,
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[recorder],
    )
    trainer.train()
    trainer.save_model()

    tokens, seconds = (sum(step[key] for step in recorder.steps) for key in ("tokens", "seconds"))
    summary = {
        "steps": len(recorder.steps),
        "tokens": tokens,
        "target_tokens": sum(len(row["chosen_ids"]) + len(row["rejected_ids"]) for row in rows),
        "train_seconds": seconds,
        "tokens_per_s": tokens / seconds,
        "peak_memory_bytes": peak_resident_bytes(),
    }
    (args.output_dir / "summary.json").write_text(json.dumps(summary))


if __name__ == "__main__":
    main()
