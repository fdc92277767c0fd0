"""torchtune's recipes, and what takes their place."""

from typing import NamedTuple

from ft_recipes.errors import InputError


class Twin(NamedTuple):
    name: str
    lora: bool


TWINS = {
    "lora_finetune_single_device": Twin("lora-single", True),
    "lora_finetune_distributed": Twin("lora-distributed", True),
    "full_finetune_single_device": Twin("full-single", False),
    "full_finetune_distributed": Twin("full-distributed", False),
    "qat_distributed": Twin("qat-distributed", False),
    "qat_lora_finetune_distributed": Twin("qat-distributed", True),
    "knowledge_distillation_single_device": Twin("distill-single", True),
    "knowledge_distillation_distributed": Twin("distill-distributed", True),
    "lora_dpo_single_device": Twin("dpo-single", True),
    "lora_dpo_distributed": Twin("dpo-distributed", True),
    "full_dpo_distributed": Twin("dpo-distributed", False),
    "dev/lora_finetune_distributed_multi_dataset": Twin("lora-distributed", True),
}
_OTHERS = {
    "generate": "Use `ft generate`",
    "dev/generate_v2": "Use `ft generate`",
    "dev/generate_v2_distributed": "Use `ft generate`",
    "eleuther_eval": "Use `ft eval`",
    "quantize": "`ft export --format gguf` writes quantised weights",
    "ppo_full_finetune_single_device": "dpo-single learns from preferences without a reward model",
    "dev/early_exit_finetune_distributed": "full-distributed trains all weights, without early exits",
}


def own_name(recipe: str) -> str:
    """ft's name for one of torchtune's recipes. Any other name is returned as it is."""
    if recipe in _OTHERS:
        raise InputError(f"torchtune's recipe {recipe} has no twin in ft. {_OTHERS[recipe]}.")
    return TWINS[recipe].name if recipe in TWINS else recipe
