"""LoRA, DoRA and NF4 for any torch model, with merging and PEFT-format files."""

from ft_peft.files import load_adapter, save_adapter
from ft_peft.lora import add_lora, initial_factors, initial_magnitudes
from ft_peft.merge import merge_lora
from ft_peft.quantize import quantize_nf4, quantized_weights

__all__ = [
    "add_lora",
    "initial_factors",
    "initial_magnitudes",
    "load_adapter",
    "merge_lora",
    "quantize_nf4",
    "quantized_weights",
    "save_adapter",
]
