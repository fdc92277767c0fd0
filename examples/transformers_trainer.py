"""ft-peft and ft-memory inside an unchanged transformers Trainer.

python examples/transformers_trainer.py HuggingFaceTB/SmolLM2-135M-Instruct examples/support-train.jsonl adapter
"""

import json
import sys
import tempfile
from pathlib import Path
from types import MethodType
from typing import Any

import torch
import transformers
from torch import Tensor

import ft_memory
import ft_peft


def load_for_lora(name: str, device: str = "cpu", *, checkpointing: bool = False) -> Any:
    """A transformers model with ft's adapters and loss. The weights stay in the checkpoint's dtype."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="auto").to(device)
    ft_peft.add_lora(model, rank=8, alpha=16)
    if not ft_memory.has_native_bf16(device):
        ft_memory.compute_in(model, torch.float32)
    if checkpointing:
        blocks = ft_memory.find_blocks(model)
        ft_memory.checkpoint_blocks(blocks)
        ft_memory.return_freed_memory(blocks)
    model.forward = MethodType(fused_loss, model)
    return model


def fused_loss(
    model: Any, input_ids: Tensor, labels: Tensor, attention_mask: Tensor | None = None, **step: Any
) -> dict[str, Tensor]:
    """Stands in for the forward of a model whose logits are its head's plain output, as Llama's and Qwen's are."""
    hidden = model.get_decoder()(input_ids, attention_mask=attention_mask, use_cache=False).last_hidden_state
    targets = labels[:, 1:]
    total = ft_memory.linear_cross_entropy(hidden[:, :-1], model.get_output_embeddings().weight, targets)
    # The Trainer counts the targets of all the batches that it accumulates.
    return {"loss": total / (step.get("num_items_in_batch") or (targets != -100).sum())}


def read_rows(path: Path, tokenizer: Any) -> list[dict[str, list[int]]]:
    rows = []
    for row in map(json.loads, path.read_text(encoding="utf-8").splitlines()):
        turns = [{"role": "user", "content": row["input"]}, {"role": "assistant", "content": row["output"]}]
        ids = tokenizer.apply_chat_template(turns, return_dict=False)
        prompt = len(tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True, return_dict=False))
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return rows


def train(model: Any, tokenizer: Any, data: Path) -> list[dict[str, float]]:
    with tempfile.TemporaryDirectory() as scratch:
        arguments = transformers.TrainingArguments(
            scratch,
            use_cpu=model.device.type == "cpu",
            learning_rate=2e-3,
            num_train_epochs=1,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            logging_steps=1,
            # The Trainer's checkpoints would hold the frozen weights too.
            save_strategy="no",
            report_to="none",
        )
        collator = transformers.DataCollatorForSeq2Seq(tokenizer)
        trainer = transformers.Trainer(model, arguments, collator, train_dataset=read_rows(data, tokenizer))
        trainer.train()
    return trainer.state.log_history


if __name__ == "__main__":
    name, data, result = sys.argv[1:]
    model = load_for_lora(name, "cuda" if torch.cuda.is_available() else "cpu")
    train(model, transformers.PreTrainedTokenizerFast.from_pretrained(name), Path(data))
    ft_peft.save_adapter(model, result, base_model=name)
