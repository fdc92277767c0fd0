"""One run of TRL's DPOTrainer with LoRA on the CPU. Its rows have `prompt`, `chosen` and `rejected`."""

from typing import Any

from datasets import Dataset
from transformers import set_seed
from trl import DPOConfig, DPOTrainer

from tools.benchmark.harness.labels import load_tokenizer
from tools.benchmark.harness.rows import read_jsonl
from tools.benchmark.peers.commands import peer_parser
from tools.benchmark.peers.trainer_setup import StepRecorder, lora_config, trl_settings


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


def main() -> None:
    args = peer_parser(__doc__, "--bf16").parse_args()
    set_seed(0)
    tokenizer = load_tokenizer(args.model)
    rows = [tokenize(pair, tokenizer) for pair in read_jsonl(args.train)]
    recorder = StepRecorder(args.output_dir)
    trainer = TokenizedDPOTrainer(
        args.model,
        args=DPOConfig(**trl_settings(args)),
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=lora_config(),
        callbacks=[recorder],
    )
    trainer.train()
    trainer.save_model()
    recorder.log.summarize(target_tokens=sum(len(row["chosen_ids"] + row["rejected_ids"]) for row in rows))


if __name__ == "__main__":
    main()
