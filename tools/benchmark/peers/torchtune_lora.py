"""One run of torchtune's own `lora_finetune_single_device` recipe on the CPU, in torchtune's environment.

`--model` is the folder of a Llama, and the rows have `input_ids` and `labels`.
"""

import argparse
import json
import runpy
import sysconfig
from pathlib import Path
from typing import Any

from tools.benchmark.harness.labels import count_targets
from tools.benchmark.harness.options import LORA_ALPHA, LORA_RANK
from tools.benchmark.harness.rows import read_jsonl
from tools.benchmark.peers.commands import peer_parser
from tools.benchmark.peers.step_log import StepLog

# torchtune installs its recipes as scripts, which refuse to be imported.
RECIPE = Path(sysconfig.get_path("purelib"), "recipes", "lora_finetune_single_device.py")


def labelled_rows(_tokenizer: Any, path: str) -> list[dict[str, list[int]]]:
    return [{"tokens": row["input_ids"], "labels": row["labels"]} for row in read_jsonl(Path(path))]


class StepLogger:
    """A torchtune metric logger. The recipe tells it only a loss and a rate of target tokens."""

    def __init__(self, folder: str, train: str, step_rows: int) -> None:
        self._log = StepLog(Path(folder))
        self._rows = read_jsonl(Path(train))
        self._step_rows = step_rows

    def log_config(self, _: Any) -> None:
        pass

    def log_dict(self, payload: dict[str, Any], step: int) -> None:
        rows = self._rows[(step - 1) * self._step_rows : step * self._step_rows]
        self._log.add(
            loss=float(payload["loss"]),
            tokens=sum(len(row["input_ids"]) for row in rows),
            seconds=sum(map(count_targets, rows)) / float(payload["tokens_per_second_per_gpu"]),
        )

    def close(self) -> None:
        self._log.summarize()


def model_builder(config: dict[str, Any]) -> dict[str, Any]:
    return {
        "_component_": "torchtune.models.llama3_2.lora_llama3_2",
        "vocab_size": config["vocab_size"],
        "num_layers": config["num_hidden_layers"],
        "num_heads": config["num_attention_heads"],
        "num_kv_heads": config["num_key_value_heads"],
        "embed_dim": config["hidden_size"],
        "intermediate_dim": config["intermediate_size"],
        "max_seq_len": config["max_position_embeddings"],
        "norm_eps": config["rms_norm_eps"],
        "rope_base": config["rope_theta"],
        # The builder always has Llama 3's scaled RoPE, which a factor of 1 makes the plain one.
        "scale_factor": (config.get("rope_scaling") or {}).get("factor", 1),
        "tie_word_embeddings": config["tie_word_embeddings"],
        "lora_attn_modules": ["q_proj", "k_proj", "v_proj", "output_proj"],
        "apply_lora_to_mlp": True,
        "lora_rank": LORA_RANK,
        "lora_alpha": LORA_ALPHA,
    }


def recipe_config(args: argparse.Namespace) -> dict[str, Any]:
    model = Path(args.model)
    return {
        "output_dir": str(args.output_dir),
        "model": model_builder(json.loads((model / "config.json").read_text())),
        # This also reorders the rows of q and k for torchtune's layout of RoPE.
        "checkpointer": {
            "_component_": "torchtune.training.FullModelHFCheckpointer",
            "checkpoint_dir": str(model),
            "checkpoint_files": sorted(file.name for file in model.glob("*.safetensors")),
            "model_type": "LLAMA3_2",
            "output_dir": str(args.output_dir),
        },
        "resume_from_checkpoint": False,
        "save_adapter_weights_only": True,
        # With rows that are ids already, the recipe asks its tokenizer for nothing else.
        "tokenizer": {"_component_": "types.SimpleNamespace", "pad_id": 0},
        "dataset": {"_component_": "__main__.labelled_rows", "path": str(args.train)},
        "shuffle": False,
        "seed": 0,
        "epochs": 1,
        "max_steps_per_epoch": None,
        "batch_size": args.batch_size,
        "gradient_accumulation_steps": args.accumulation,
        "optimizer": {"_component_": "torch.optim.AdamW", "fused": True, "lr": args.lr, "weight_decay": 0.0},
        "lr_scheduler": {
            "_component_": "torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup",
            "num_warmup_steps": 0,
        },
        "loss": {"_component_": "torchtune.modules.loss.CEWithChunkedOutputLoss"},
        "metric_logger": {
            "_component_": "__main__.StepLogger",
            "folder": str(args.output_dir),
            "train": str(args.train),
            "step_rows": args.batch_size * args.accumulation,
        },
        "device": "cpu",
        "dtype": "bf16" if args.bf16 else "fp32",
        "compile": False,
        "enable_activation_checkpointing": args.checkpointing,
    }


def main() -> None:
    args = peer_parser(__doc__, "--bf16").parse_args()
    script = runpy.run_path(str(RECIPE))
    config = script["DictConfig"](recipe_config(args))
    recipe = script["LoRAFinetuneRecipeSingleDevice"](config)
    recipe.setup(config)
    recipe.train()
    recipe.cleanup()


if __name__ == "__main__":
    main()
