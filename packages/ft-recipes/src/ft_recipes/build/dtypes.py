"""Which dtype a run holds its weights in, and which it computes in."""

import logging

import torch

import ft_kernels
import ft_memory
from ft_models import Architecture
from ft_recipes.errors import InputError
from ft_recipes.machine.cards import Card
from ft_recipes.settings import Config

logger = logging.getLogger(__name__)

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
NAMES = {dtype: name for name, dtype in DTYPES.items()}


def stored_dtype(
    config: Config, checkpoint: torch.dtype, device: torch.device, card: Card | None
) -> torch.dtype:
    """`card` stands for a device that is only planned for."""
    if config.dtype == "fp16" and not config.lora:
        raise InputError(
            "dtype=fp16 is for the frozen base of an adapter: weights that train would lose their updates in it. "
            "Set dtype=fp32, or dtype=bf16 for half the memory."
        )
    if config.dtype != "auto" or checkpoint != torch.float16:
        return DTYPES.get(config.dtype, checkpoint)
    in_int16 = config.lora and config.kernels is not False and not int16_obstacle(device)
    if config.compute_dtype == "bf16" or (
        config.compute_dtype == "auto" and _has_bf16(device, card) and not in_int16
    ):
        return torch.bfloat16  # Products would round the weights to it anyway, or they train.
    return torch.float16 if config.lora else torch.float32


def teacher_dtype(config: Config, checkpoint: torch.dtype) -> torch.dtype:
    """`dtype=fp16` describes the student's checkpoint, and would cut the range of a teacher in another."""
    return checkpoint if config.dtype in ("auto", "fp16") else DTYPES[config.dtype]


def compute_dtype(
    config: Config, model: Architecture, dtype: torch.dtype, device: torch.device, card: Card | None
) -> torch.dtype:
    """Of the activations, for weights that are held in `dtype`, unless the run `uses_int16`."""
    if config.compute_dtype != "auto":
        _check_asked(config, model, dtype, device, card)
        return DTYPES[config.compute_dtype]
    if dtype == torch.float32 or (dtype == torch.bfloat16 and _has_bf16(device, card)):
        return dtype
    if device.type != "cuda":
        return torch.float32
    if obstacle := _scaling_obstacle(config) or _widening_norms(model, dtype, torch.float16):
        logger.info("Computing in fp32 and not in the faster fp16, as %s.", obstacle)
        return torch.float32
    reason = "the weights are fp16" if dtype == torch.float16 else "this GPU has no bf16"
    logger.info("Chose compute_dtype=fp16 with loss scaling, as %s.", reason)
    return torch.float16


def uses_int16(config: Config, model: Architecture, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether the large products are in int16. The activations are then fp32."""
    obstacle = "kernels=false" if config.kernels is False else int16_obstacle(device)
    if config.compute_dtype == "int16" and obstacle:
        raise InputError(f"compute_dtype=int16 cannot take effect, as {obstacle}. Remove it.")
    if config.compute_dtype != "auto" or obstacle:
        return config.compute_dtype == "int16"
    narrow = dtype != torch.float32 or bool(config.lora and config.lora.quantize_base)
    return narrow and int16_is_fastest(model, dtype, config.method.rounds_weights)


def int16_obstacle(device: torch.device) -> str | None:
    return (
        ft_kernels.missing("cpu") if device.type == "cpu" else f"it is for a CPU, and the device is {device}"
    )


def int16_is_fastest(model: Architecture, dtype: torch.dtype, rounds_weights: bool) -> bool:
    """On a CPU that has the kernels. As measured on one, it beats fp32, and bf16 where they serve every layer."""
    if dtype == torch.float16 or not ft_memory.has_native_bf16("cpu"):
        return True
    has_matrix_unit = torch.cpu.get_capabilities().get("amx_bf16")
    return model.capabilities.fuses and not (has_matrix_unit or rounds_weights)


def _has_bf16(device: torch.device, card: Card | None) -> bool:
    return card.has_bf16 if card else ft_memory.has_native_bf16(device)


def _check_asked(
    config: Config, model: Architecture, dtype: torch.dtype, device: torch.device, card: Card | None
) -> None:
    asked = config.compute_dtype
    if asked == "bf16" and not _has_bf16(device, card):
        if device.type != "cpu":
            name = card.name if card else f"{device.type} device"
            raise InputError(f"compute_dtype=bf16, but this {name} has no bf16. Remove it.")
        logger.warning("compute_dtype=bf16 is emulated on this CPU, and many times slower than fp32.")
    if asked == "fp16" and (obstacle := _scaling_obstacle(config)):
        raise InputError(f"compute_dtype=fp16 cannot take effect, as {obstacle}. Remove one of them.")
    if asked == "fp16" and device.type == "cpu":
        logger.warning("compute_dtype=fp16 is for GPUs. On most CPUs it is many times slower than auto.")
    if asked != "fp32" and (obstacle := _widening_norms(model, dtype, DTYPES[asked])):
        logger.warning("compute_dtype=%s has little effect, as %s. Set dtype=%s.", asked, obstacle, asked)


def _scaling_obstacle(config: Config) -> str | None:
    """Loss scaling must see all of a step's gradients before any is used."""
    if config.optimizer_in_bwd is True:
        return "optimizer_in_bwd moves weights before an overflow can be seen"
    if config.optimizer.name == "cpu_offload_adamw":
        return "cpu_offload_adamw copies gradients away while they are still scaled"
    return None


def _widening_norms(model: Architecture, dtype: torch.dtype, compute: torch.dtype) -> str | None:
    """transformers' norms multiply by their weight, and a product of two different dtypes is fp32."""
    if model.capabilities.norms_keep_dtype or dtype == compute:
        return None
    return f"with {NAMES[dtype]} weights this model's norms turn {NAMES[compute]} activations to fp32"
