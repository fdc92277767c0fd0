"""One LoRA fine-tune in a transformers Trainer on the CPU, with PEFT or with ft-peft and ft-memory."""

import argparse
import json
from pathlib import Path
from typing import Any

import peft
import transformers

from examples.transformers_trainer import load_for_lora
from tools.benchmark.machine import has_native_bf16
from tools.benchmark.trl_worker import StepRecorder, peak_resident_bytes, tokenize


class TrainerRecorder(StepRecorder):
    def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        super().on_log(logs=logs | {"num_tokens": logs.get("num_input_tokens_seen")})


def load_with_peft(name: str) -> Any:
    dtype = "bfloat16" if has_native_bf16() else "float32"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(model, lora)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["peft", "ft"])
    parser.add_argument("--model", required=True)
    parser.add_argument("--train", type=Path, required=True)
    parser.add_argument("--accumulation", type=int, required=True)
    parser.add_argument("--output-dir", type=Path, required=True)
    parser.add_argument("--checkpointing", action="store_true")
    args = parser.parse_args()

    ours = args.library == "ft"
    model = (
        load_for_lora(args.model, checkpointing=args.checkpointing) if ours else load_with_peft(args.model)
    )
    args.output_dir.mkdir(exist_ok=True)
    arguments = transformers.TrainingArguments(
        str(args.output_dir),
        use_cpu=True,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=args.accumulation,
        activation_checkpointing=args.checkpointing and not ours,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        learning_rate=3e-4,
        include_num_input_tokens_seen="all",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = tokenize(args.train, transformers.PreTrainedTokenizerFast.from_pretrained(args.model))
    recorder = TrainerRecorder(args.output_dir / "metrics.jsonl")
    transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[recorder]).train()

    tokens, seconds = (sum(step[key] for step in recorder.steps) for key in ("tokens", "seconds"))
    summary = {
        "tokens": tokens,
        "train_seconds": seconds,
        "tokens_per_s": tokens / seconds,
        "peak_memory_bytes": peak_resident_bytes(),
    }
    (args.output_dir / "summary.json").write_text(json.dumps(summary))


if __name__ == "__main__":
    main()
