"""One LoRA fine-tune in a transformers Trainer on the CPU, with PEFT or with ft-peft and ft-memory."""

from typing import Any

import peft
import transformers

from examples.transformers_trainer import load_for_lora
from tools.benchmark.harness.labels import label_rows, load_tokenizer
from tools.benchmark.harness.machine import has_native_bf16
from tools.benchmark.peers.commands import peer_parser
from tools.benchmark.peers.trainer_setup import StepRecorder, lora_config, trainer_settings


def load_with_peft(name: str) -> Any:
    dtype = "bfloat16" if has_native_bf16() else "float32"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    return peft.get_peft_model(model, lora_config())


def main() -> None:
    parser = peer_parser(__doc__)
    parser.add_argument("library", choices=["peft", "ft"])
    args = parser.parse_args()

    settings = trainer_settings(args)
    if args.library == "ft":
        model = load_for_lora(args.model, checkpointing=settings.pop("activation_checkpointing"))
    else:
        model = load_with_peft(args.model)
    arguments = transformers.TrainingArguments(**settings, include_num_input_tokens_seen="all")
    rows = label_rows(args.train, load_tokenizer(args.model))
    recorder = StepRecorder(args.output_dir, tokens_key="num_input_tokens_seen")
    transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[recorder]).train()
    recorder.log.summarize()


if __name__ == "__main__":
    main()
