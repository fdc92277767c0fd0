"""Folding adapters into the weights they adapt."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor, nn

from ft_peft import kernels, nf4, stacks
from ft_peft.files import read_adapter
from ft_peft.linear import NF4_PARTS, AdaptedLinear, converted_layers
from ft_peft.lora import parameter_name
from ft_peft.rows import ROWS, merge_rows, padded

_ADDED = ("lora_A", "lora_B", "lora_magnitude_vector", *NF4_PARTS[1:])
_SETTINGS = ("quantized", "adapted", "dora", "alpha", "scale", "dropout", "float8")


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
    merge_rows(model)
    return "decoded nf4" if decoded else "original"


def merged_weights(
    weights: Iterable[tuple[str, Tensor]], folder: str | Path, *, decode_nf4: bool = False
) -> Iterator[tuple[str, Tensor]]:
    """A base model's stream of weights with the adapter in `folder` merged in, one tensor at a time.

    The order is kept, and what the adapter changes comes out in fp32. Tables grow to hold its trained rows.
    With `decode_nf4`, each weight that training held in NF4 is first rounded as it was then.
    Raises ValueError if the adapter does not fit these weights.
    """
    files = read_adapter(folder)
    unused, token_ids, whole = dict(files.tensors), files.token_ids(), set(files.whole_tensors())
    in_nf4 = files.origin.get("nf4_weights")
    decode_nf4 = decode_nf4 and files.origin.get("trained_on") != "original"
    for name, tensor in weights:
        path, _, kind = name.rpartition(".")
        # An adapter that does not list them was trained with the blocks' matrices in NF4.
        if decode_nf4 and (name in in_nf4 if in_nf4 else ".layers." in name and tensor.ndim == 2):
            matrix = tensor.flatten(0, -2)
            tensor = kernels.decode(nf4.encode(matrix), matrix.shape[1], torch.float32).reshape(tensor.shape)
        try:
            if name in whole:
                tensor = unused.pop(name).view_as(tensor).float()
            elif kind == "weight" and f"{path}.lora_A.weight" in unused:
                a, b = (unused.pop(f"{path}.lora_{factor}.weight") for factor in "AB")
                lengths = unused.pop(f"{path}.lora_magnitude_vector.weight", None)
                tensor = _sum(tensor.float(), a, b, files.config["lora_alpha"] / len(a), lengths)
            elif path in token_ids or (token_ids and name == "lm_head.bias"):
                ids = token_ids.get(path) or next(iter(token_ids.values()))
                tensor = padded(tensor, max(ids) + 1).float()
                if kind == "weight":
                    tensor[ids] = unused.pop(f"{path}.{ROWS}").float()
        except (RuntimeError, KeyError) as error:
            raise ValueError(
                f"The adapter in {folder} does not fit {name} ({error}). Use the model it was trained on."
            ) from None
        yield name, tensor
    if unused:
        raise ValueError(
            f"The adapter in {folder} has {min(unused)}, which the model lacks. Use the model it was trained on."
        )


def _merged(layer: AdaptedLinear, base: Tensor) -> Tensor:
    lengths = layer.lora_magnitude_vector.weight if layer.dora else None
    return _sum(base, layer.lora_A.weight, layer.lora_B.weight, layer.scale, lengths)


def _sum(base: Tensor, a: Tensor, b: Tensor, scale: float, lengths: Tensor | None) -> Tensor:
    merged = base.addmm(b.to(base), a.to(base), alpha=scale)
    return merged if lengths is None else nn.functional.normalize(merged, dim=1) * lengths.to(base)[:, None]


def _make_plain(layer: nn.Linear, weight: Tensor) -> None:
    for name in _ADDED:
        if hasattr(layer, name):
            delattr(layer, name)
    for name in _SETTINGS:
        vars(layer).pop(name, None)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    layer.__class__ = nn.Linear
