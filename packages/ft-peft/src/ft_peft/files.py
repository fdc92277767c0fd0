"""Adapter folders in PEFT's format."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn

from ft_peft.linear import converted_layers, select_layers
from ft_peft.lora import adapted_layers, add_lora

FORMAT_VERSION = 1
_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# A file of its own, since PEFT warns about keys that it does not know.
_ORIGIN = "ft_adapter.json"
_PREFIX = "base_model.model."
# PEFT options that change what an adapter computes without adding a tensor that would give them away.
_UNSUPPORTED = (
    "alora_invocation_tokens",
    "alpha_pattern",
    "fan_in_fan_out",
    "layer_replication",
    "rank_pattern",
    "use_qalora",
    "use_rslora",
)


def save_adapter(
    model: nn.Module,
    folder: str | Path,
    *,
    base_model: str,
    weights: Iterable[tuple[str, Tensor]] | None = None,
) -> None:
    """Write a folder that `peft.PeftModel.from_pretrained` loads onto `base_model`.

    `weights` replaces the trainable parameters' own values, as when they are gathered from several processes.
    """
    layers = adapted_layers(model)
    if not layers:
        raise ValueError("The model has no adapters to save. Call add_lora first.")
    names = _adapter_names(model)
    others = [name for name, p in model.named_parameters() if p.requires_grad and name not in names]
    if others:
        raise ValueError(
            f"{others[0]} is trainable but not part of an adapter, so it would be lost. Freeze it."
        )
    values = dict(model.named_parameters() if weights is None else weights)
    tensors = {_file_name(name): values[name].detach().cpu().contiguous() for name in names}
    first = next(iter(layers.values()))
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if hasattr(model, "get_output_embeddings") else None,
        "base_model_name_or_path": base_model,
        "r": first.lora_A.weight.shape[0],
        "lora_alpha": first.alpha,
        "lora_dropout": first.dropout,
        "target_modules": _shortest_targets(model, list(layers)),
        "use_dora": first.dora,
        "bias": "none",
        "inference_mode": True,
    }
    quantized = any(layer.quantized for layer in converted_layers(model).values())
    origin = {"format_version": FORMAT_VERSION, "trained_on": "nf4" if quantized else "original"}
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _WEIGHTS).write_bytes(save(tensors, {"format": "pt"}))  # `save_file` would ignore the umask.
    for name, value in ((_CONFIG, config), (_ORIGIN, origin)):
        (folder / name).write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def load_adapter(model: nn.Module, folder: str | Path) -> None:
    """Add the LoRA or DoRA adapter in `folder`, written by ft or by PEFT, to a model that has none."""
    folder = Path(folder)
    config = json.loads((folder / _CONFIG).read_bytes())
    _check_supported(config, folder)
    tensors = load_file(folder / _WEIGHTS)
    suffix = ".lora_A.weight"
    targets = [name.removeprefix(_PREFIX).removesuffix(suffix) for name in tensors if name.endswith(suffix)]
    rank, dora = config["r"], bool(config.get("use_dora"))

    expected: dict[str, tuple[int, ...]] = {}
    for path, layer in select_layers(model, targets).items():
        expected[f"{_PREFIX}{path}.lora_A.weight"] = rank, layer.in_features
        expected[f"{_PREFIX}{path}.lora_B.weight"] = layer.out_features, rank
        if dora:
            expected[f"{_PREFIX}{path}.lora_magnitude_vector"] = (layer.out_features,)
    found = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    for name in sorted(expected.keys() | found.keys()):
        if expected.get(name) != found.get(name):
            raise ValueError(
                f"{folder / _WEIGHTS}: {name} is {found.get(name, 'missing')} in the file and "
                f"{expected.get(name, 'unknown')} in the model. Load it onto the model it was trained on."
            )

    dropout = config.get("lora_dropout", 0.0)
    add_lora(model, rank=rank, alpha=config["lora_alpha"], dropout=dropout, targets=targets, dora=dora)
    with torch.no_grad():
        for name in _adapter_names(model):
            model.get_parameter(name).copy_(tensors[_file_name(name)])


def _check_supported(config: dict[str, Any], folder: Path) -> None:
    if config.get("peft_type") != "LORA":
        raise ValueError(f"{folder / _CONFIG}: peft_type is {config.get('peft_type')!r}, not 'LORA'.")
    used = [key for key in _UNSUPPORTED if config.get(key)]
    # Other initialisations (PiSSA, LoftQ, ...) rewrite the base weights when PEFT loads the adapter.
    if config.get("init_lora_weights", True) not in (True, False, "gaussian", "eva", "orthogonal"):
        used.append("init_lora_weights")
    if used:
        raise ValueError(
            f"{folder / _CONFIG}: {', '.join(used)} is not supported. Load this adapter with PEFT."
        )


def _adapter_names(model: nn.Module) -> list[str]:
    return [
        name
        for path, layer in adapted_layers(model).items()
        for child, factor in layer.named_children()
        for name, _ in factor.named_parameters(f"{path}.{child}")
    ]


def _file_name(name: str) -> str:
    return _PREFIX + name.replace("lora_magnitude_vector.weight", "lora_magnitude_vector")


def _shortest_targets(model: nn.Module, paths: list[str]) -> list[str]:
    """Layer names where they select exactly these layers, as servers expect; otherwise whole paths."""
    names = {path.rpartition(".")[2] for path in paths}
    selected = [path for path, _ in model.named_modules() if path.rpartition(".")[2] in names]
    return sorted(names) if selected == paths else paths
