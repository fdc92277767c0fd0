"""Folding adapters into the weights they adapt."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn

from ft_peft import kernels, stacks
from ft_peft.linear import NF4_PARTS, AdaptedLinear, converted_layers
from ft_peft.lora import parameter_name

_ADDED = ("lora_A", "lora_B", "lora_magnitude_vector", *NF4_PARTS[1:])
_SETTINGS = ("quantized", "adapted", "dora", "alpha", "scale", "dropout")


@torch.no_grad()
def merge_lora(
    model: nn.Module, *, original: Callable[[str], Tensor] | None = None
) -> Literal["original", "decoded nf4"]:
    """Turn every adapted or quantised layer back into a plain `nn.Linear`, and say which base was used.

    An NF4 layer is merged onto its decoded weight, which is what the adapter was trained against, unless
    `original` maps a parameter's name to its unquantised value. Merged weights are rounded to the
    model's dtype, so merge in fp32 to keep a small adapter's every detail.
    """
    layers = converted_layers(model)
    if not layers:
        raise ValueError("The model has no adapters to merge.")
    decoded = original is None and any(layer.quantized for layer in layers.values())
    inside = {id(parameter) for layer in layers.values() for parameter in layer.parameters()}
    other_dtype = next((p.dtype for p in model.parameters() if id(p) not in inside), torch.float32)
    for path, layer in layers.items():
        if layer.quantized and original is not None:
            base = original(parameter_name(path, "weight")).to(layer.weight.device, torch.float32)
        else:
            base = kernels.decode(layer.stored, layer.in_features, torch.float32)
        merged = _merged(layer, base) if layer.adapted else base
        merged = merged.to(other_dtype if layer.quantized else layer.weight.dtype)
        _make_plain(layer, merged.contiguous())
    stacks.restore_stacks(model, other_dtype, original)
    return "decoded nf4" if decoded else "original"


def _merged(layer: AdaptedLinear, base: Tensor) -> Tensor:
    a, b = (factor.weight.to(base) for factor in (layer.lora_A, layer.lora_B))
    merged = base.addmm(b, a, alpha=layer.scale)
    if layer.dora:
        merged = nn.functional.normalize(merged, dim=1) * layer.lora_magnitude_vector.weight.to(base)[:, None]
    return merged


def _make_plain(layer: nn.Linear, weight: Tensor) -> None:
    for name in _ADDED:
        if hasattr(layer, name):
            delattr(layer, name)
    for name in _SETTINGS:
        vars(layer).pop(name, None)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    layer.__class__ = nn.Linear
