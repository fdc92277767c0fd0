"""The architecture, as config.json states it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ft_models.errors import ModelError
from ft_models.hub import read_json
from ft_models.rope import Rope, read_rope

_FAMILIES = ("llama",)
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True)
class ModelConfig:
    """Fields carry their names in config.json."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int
    rms_norm_eps: float
    attention_bias: bool
    mlp_bias: bool
    tie_word_embeddings: bool
    rope: Rope
    dtype: torch.dtype


def read_config(folder: str | Path) -> ModelConfig:
    """Read `folder`/config.json, refusing anything that the model would not compute faithfully."""
    path = Path(folder) / "config.json"
    settings = {key: value for key, value in read_json(path).items() if value is not None}
    try:
        _check_supported(settings)
        return _parse(settings)
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from None


def _check_supported(settings: dict[str, Any]) -> None:
    family = settings.get("model_type")
    if family not in _FAMILIES:
        raise ModelError(
            f"model_type {family!r} is not supported. Use a model of the Llama family "
            "(Llama 2, 3, 3.1, 3.2, SmolLM2)."
        )
    if "quantization_config" in settings:
        raise ModelError("the weights are already quantised. Name the model they were made from.")
    only = {
        "architectures": ["LlamaForCausalLM"],
        "hidden_act": "silu",
        "attention_dropout": 0,
        "rope_interleaved": False,
    }
    for key, supported in only.items():
        if settings.get(key, supported) != supported:
            raise ModelError(f"{key} is {settings[key]!r}, and only {supported!r} is supported.")


def _parse(settings: dict[str, Any]) -> ModelConfig:
    def size(key: str, default: int | None = None) -> int:
        value = settings.get(key, default)
        if type(value) is not int or value < 1:
            raise ModelError(f"{key} must be a positive whole number, not {value!r}.")
        return value

    heads = size("num_attention_heads")
    key_value_heads = size("num_key_value_heads", heads)
    if heads % key_value_heads:
        raise ModelError(
            f"num_key_value_heads ({key_value_heads}) must divide num_attention_heads ({heads})."
        )
    max_positions = size("max_position_embeddings", 2048)
    epsilon = settings.get("rms_norm_eps", 1e-6)
    if not isinstance(epsilon, int | float):
        raise ModelError(f"rms_norm_eps must be a number, not {epsilon!r}.")
    return ModelConfig(
        vocab_size=size("vocab_size"),
        hidden_size=size("hidden_size"),
        intermediate_size=size("intermediate_size"),
        num_hidden_layers=size("num_hidden_layers"),
        num_attention_heads=heads,
        num_key_value_heads=key_value_heads,
        head_dim=size("head_dim", size("hidden_size") // heads),
        max_position_embeddings=max_positions,
        rms_norm_eps=float(epsilon),
        attention_bias=bool(settings.get("attention_bias")),
        mlp_bias=bool(settings.get("mlp_bias")),
        tie_word_embeddings=bool(settings.get("tie_word_embeddings")),
        rope=read_rope(settings, max_positions),
        dtype=_DTYPES.get(str(settings.get("dtype", settings.get("torch_dtype"))), torch.float32),
    )
