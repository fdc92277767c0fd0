"""Writing a model folder that transformers and vLLM load, one tensor at a time."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ft_models.build import build_model
from ft_models.config import read_config
from ft_models.hub import INDEX_FILE, SINGLE_FILE, read_json

_DTYPE_CODES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}


def save_model(
    model: nn.Module,
    folder: str | Path,
    *,
    source: str | Path,
    weights: Iterable[tuple[str, Tensor]] | None = None,
    stop_ids: Sequence[int] = (),
    shard_bytes: int = 5 * 10**9,
) -> None:
    """Write the weights, config.json and generation_config.json; the last two start from those in `source`.

    `weights` replaces the model's own values, in the order of `named_parameters`, as when they are
    gathered from several processes. Generation is set to stop at `stop_ids` as well.
    """
    folder, source = Path(folder), Path(source)
    parameters = dict(model.named_parameters())
    architecture = dict(build_model(read_config(source)).named_parameters())
    if extra := sorted(parameters.keys() - architecture.keys()):
        raise ValueError(
            f"{extra[0]} is not part of the architecture, and would be ignored. Merge adapters first."
        )
    dtypes = {parameter.dtype for parameter in parameters.values()}
    if len(dtypes) != 1 or not dtypes <= _DTYPE_CODES.keys():
        raise ValueError(f"A saved model has one floating dtype, not {dtypes}. Convert it first.")
    folder.mkdir(parents=True, exist_ok=True)
    _write_weights(folder, parameters, parameters.items() if weights is None else weights, shard_bytes)

    config = read_json(source / "config.json")
    config["dtype"] = config["torch_dtype"] = str(dtypes.pop()).removeprefix("torch.")
    config["tie_word_embeddings"] = "lm_head.weight" not in parameters
    _write_json(folder / "config.json", config)

    if (source / "generation_config.json").exists():
        generation = read_json(source / "generation_config.json")
    else:
        generation = {key: config[key] for key in ("bos_token_id", "eos_token_id") if key in config}
    known = generation.get("eos_token_id")
    stops = [*(known if isinstance(known, list) else [known]), *stop_ids]
    generation["eos_token_id"] = [token for token in dict.fromkeys(stops) if token is not None] or None
    _write_json(folder / "generation_config.json", generation)


def _write_weights(
    folder: Path, layout: dict[str, nn.Parameter], weights: Iterable[tuple[str, Tensor]], shard_bytes: int
) -> None:
    # safetensors' own writer needs a whole file's tensors at once, and ignores the umask.
    headers = _plan_files(layout, shard_bytes)
    files = [f"model-{index + 1:05}-of-{len(headers):05}.safetensors" for index in range(len(headers))]
    if len(headers) == 1:
        files = [SINGLE_FILE]
    stream = iter(weights)
    for file, header in zip(files, headers, strict=True):
        text = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
        text += b" " * (-len(text) % 8)
        with (folder / file).open("wb") as output:
            output.write(len(text).to_bytes(8, "little") + text)
            for expected in header:
                name, tensor = next(stream)
                if (name, tensor.shape, tensor.dtype) != (expected, layout[name].shape, layout[name].dtype):
                    raise ValueError(f"Expected the values of {expected}, got {name} {tuple(tensor.shape)}.")
                output.write(tensor.detach().cpu().contiguous().view(torch.uint8).numpy().data)
    if len(files) > 1:
        weight_map = {name: file for file, header in zip(files, headers, strict=True) for name in header}
        total = sum(parameter.numel() * parameter.element_size() for parameter in layout.values())
        _write_json(folder / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": weight_map})


def _plan_files(layout: dict[str, nn.Parameter], shard_bytes: int) -> list[dict[str, Any]]:
    headers: list[dict[str, Any]] = [{}]
    used = 0
    for name, parameter in layout.items():
        size = parameter.numel() * parameter.element_size()
        if used and used + size > shard_bytes:
            headers.append({})
            used = 0
        code = _DTYPE_CODES[parameter.dtype]
        headers[-1][name] = {
            "dtype": code,
            "shape": list(parameter.shape),
            "data_offsets": [used, used + size],
        }
        used += size
    return headers


def _write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
