"""Adapter folders in PEFT's format."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn

from ft_peft.linear import select_layers
from ft_peft.lora import adapted_layers, add_lora
from ft_peft.rows import ROWS, grow_tables, train_rows, trained_rows

FORMAT_VERSION = 1
_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# A file of its own, since PEFT warns about keys that it does not know.
_ORIGIN = "ft_adapter.json"
_PREFIX = "base_model.model."
# PEFT options that change what an adapter computes without adding a tensor that would give them away.
_UNSUPPORTED = (
    "alora_invocation_tokens",
    "alpha_pattern",
    "layer_replication",
    "rank_pattern",
    "use_qalora",
    "use_rslora",
)
_MAGNITUDES = "lora_magnitude_vector"


class AdapterFiles(NamedTuple):
    config: dict[str, Any]
    origin: dict[str, Any]
    tensors: dict[str, Tensor]
    """Under the names of the model's parameters."""

    def token_ids(self) -> dict[str, list[int]]:
        """For the path of each table that has trained rows, their tokens."""
        given = self.config.get("trainable_token_indices")
        paths = [name.removesuffix(f".{ROWS}") for name in self.tensors if name.endswith(f".{ROWS}")]
        if not isinstance(given, dict):
            return dict.fromkeys(paths, given) if given else {}
        return {path: ids for path in paths for key, ids in given.items() if _ends_with(path, key)}

    def whole_tensors(self) -> list[str]:
        """Those of the modules that were trained whole."""
        saved = self.config.get("modules_to_save") or ()
        return [name for name in self.tensors if any(f".{path}." in f".{name}" for path in saved)]


def save_adapter(
    model: nn.Module,
    folder: str | Path,
    *,
    base_model: str,
    weights: Iterable[tuple[str, Tensor]] | None = None,
) -> None:
    """Write a folder that `peft.PeftModel.from_pretrained` loads onto `base_model`.

    Trained rows become `trainable_token_indices`, and modules that train whole `modules_to_save`.
    `weights` replaces the trainable parameters' own values, as when they are gathered from several processes.
    """
    layers = adapted_layers(model)
    if not layers:
        raise ValueError("The model has no adapters to save. Call add_lora first.")
    names = _adapter_names(model)
    whole = _whole_modules(model, set(names))
    # PEFT expects a module's persistent buffers beside its parameters.
    values = {
        k: v for path in whole for k, v in model.get_submodule(path).state_dict(prefix=f"{path}.").items()
    }
    names += values
    values.update(model.named_parameters() if weights is None else weights)
    tensors = {_file_name(name): values[name].detach().cpu().contiguous() for name in names}
    first = next(iter(layers.values()))
    config: dict[str, object] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if hasattr(model, "get_output_embeddings") else None,
        "base_model_name_or_path": base_model,
        "r": first.lora_A.weight.shape[0],
        "lora_alpha": first.alpha,
        "lora_dropout": first.dropout,
        "target_modules": _shortest_targets(model, list(layers)),
        "use_dora": first.dora,
        "fan_in_fan_out": any(getattr(layer, "transposed", False) for layer in layers.values()),
        "bias": "none",
        "inference_mode": True,
    }
    if whole:
        config["modules_to_save"] = whole
    if rows := trained_rows(model):
        config["trainable_token_indices"] = {path: each.ids for path, each in rows.items()}
    codes = "_block_codes"
    in_nf4 = [name.removesuffix(codes) for name, _ in model.named_parameters() if name.endswith(codes)]
    origin: dict[str, Any] = {"format_version": FORMAT_VERSION, "trained_on": "nf4" if in_nf4 else "original"}
    if in_nf4:
        origin["nf4_weights"] = in_nf4
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _WEIGHTS).write_bytes(save(tensors, {"format": "pt"}))  # `save_file` would ignore the umask.
    for name, value in ((_CONFIG, config), (_ORIGIN, origin)):
        (folder / name).write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def load_adapter(model: nn.Module, folder: str | Path) -> None:
    """Add the LoRA or DoRA adapter in `folder`, written by ft or by PEFT, to a model that has none.

    The embedding and the head grow if it has trained rows beyond their ends.
    """
    files = read_adapter(folder)
    config, _, tensors = files
    suffix = ".lora_A.weight"
    targets = [name.removesuffix(suffix) for name in tensors if name.endswith(suffix)]
    rank, dora = config["r"], bool(config.get("use_dora"))
    token_ids = files.token_ids()
    ids = next(iter(token_ids.values()), [])
    own = model.state_dict(keep_vars=True)
    whole = [name for name in files.whole_tensors() if name in own]

    expected: dict[str, tuple[int, ...]] = {name: tuple(own[name].shape) for name in whole}
    for path, layer in select_layers(model, targets).items():
        expected[f"{path}.lora_A.weight"] = rank, layer.in_features
        expected[f"{path}.lora_B.weight"] = layer.out_features, rank
        if dora:
            expected[f"{path}.{_MAGNITUDES}.weight"] = (layer.out_features,)
    tables = _tables(model) if ids else {}
    if token_ids != dict.fromkeys(tables, ids):
        raise ValueError(
            f"{Path(folder) / _CONFIG}: trainable_token_indices must be the same for {' and '.join(tables)}. "
            "Load this adapter with PEFT."
        )
    expected |= {f"{path}.{ROWS}": (len(ids), table.shape[1]) for path, table in tables.items()}
    found = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    for name in sorted(expected.keys() | found.keys()):
        if expected.get(name) != found.get(name):
            raise ValueError(
                f"{Path(folder) / _WEIGHTS}: {_file_name(name)} is {found.get(name, 'missing')} in the file and "
                f"{expected.get(name, 'unknown')} in the model. Load it onto the model it was trained on."
            )

    dropout = config.get("lora_dropout", 0.0)
    add_lora(model, rank=rank, alpha=config["lora_alpha"], dropout=dropout, targets=targets, dora=dora)
    if ids:
        grow_tables(model, max(ids) + 1)
        train_rows(model, ids)
    with torch.no_grad():
        for name in _adapter_names(model):
            model.get_parameter(name).copy_(tensors[name])
        for name in whole:
            own[name].copy_(tensors[name]).requires_grad_(isinstance(own[name], nn.Parameter))


def read_adapter(folder: str | Path) -> AdapterFiles:
    """Raises ValueError for an adapter that only PEFT can apply."""
    folder = Path(folder)
    config = json.loads((folder / _CONFIG).read_bytes())
    _check_supported(config, folder)
    origin = json.loads((folder / _ORIGIN).read_bytes()) if (folder / _ORIGIN).exists() else {}
    tensors = {_parameter_name(name): tensor for name, tensor in load_file(folder / _WEIGHTS).items()}
    return AdapterFiles(config, origin, tensors)


def _tables(model: Any) -> dict[str, Tensor]:
    """The embedding's weight and, unless it is tied, the head's, by the path of their modules."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    owners = [embedding] if head.weight is embedding.weight else [embedding, head]
    return {path: module.weight for path, module in model.named_modules() if module in owners}


def _whole_modules(model: nn.Module, adapters: set[str]) -> list[str]:
    """The largest modules in which everything trains. Raises ValueError if a trainable parameter is in none."""
    waiting = {name for name, p in model.named_parameters() if p.requires_grad and name not in adapters}
    if not waiting:
        return []
    first_names = {id(parameter): name for name, parameter in model.named_parameters()}
    # PEFT trains a copy, which would leave the other side of a tie behind.
    tied = {
        first_names[id(p)]
        for n, p in model.named_parameters(remove_duplicate=False)
        if n != first_names[id(p)]
    }
    if isinstance(head := getattr(model, "get_output_embeddings", lambda: None)(), nn.Embedding):
        tied.add(first_names[id(head.weight)])
    whole = []
    for path, module in model.named_modules():
        names = {name for name, _ in module.named_parameters(path)}
        is_container = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict)
        if path and names and names <= waiting and not names & tied and not is_container:
            whole.append(path)
            waiting -= names
    if waiting:
        raise ValueError(
            f"{min(waiting)} is trainable but neither part of an adapter nor of an untied module that trains "
            "whole, so it would be lost. Freeze it."
        )
    return whole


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
    factors = [
        name
        for path, layer in adapted_layers(model).items()
        for child, factor in layer.named_children()
        for name, _ in factor.named_parameters(f"{path}.{child}")
    ]
    return factors + [f"{path}.{ROWS}" for path in trained_rows(model)]


def _file_name(name: str) -> str:
    return _PREFIX + name.replace(f"{_MAGNITUDES}.weight", _MAGNITUDES)


def _parameter_name(name: str) -> str:
    return name.removeprefix(_PREFIX) + (".weight" if name.endswith(_MAGNITUDES) else "")


def _ends_with(path: str, end: str) -> bool:
    return f".{path}".endswith(f".{end}")


def _shortest_targets(model: nn.Module, paths: list[str]) -> list[str]:
    """Layer names where they select exactly these layers, as servers expect; otherwise whole paths."""
    names = {path.rpartition(".")[2] for path in paths}
    selected = [path for path, _ in model.named_modules() if path.rpartition(".")[2] in names]
    return sorted(names) if selected == paths else paths
