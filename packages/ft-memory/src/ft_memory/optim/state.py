"""Optimizer state as plain tensors, and resharding it when a run resumes on another number of processes."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

State = dict[str, Any]
_BITSANDBYTES_BLOCK = 256


def flatten(value: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, bool | int | float):
        yield path, torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else torch.int64)
    elif (children := _children(value)) is not None:
        for key, child in children:
            yield from flatten(child, f"{path}/{key}")
    elif isinstance(value, Tensor):
        yield path, value.detach()
    elif value is not None:
        raise ValueError(f"The optimizer's state {path} is a {type(value).__name__}, which cannot be saved.")


def restore(blank: Any, read: Callable[[str], Tensor], path: str = "") -> Any:
    """Fill `blank`, a state of the right structure, with the values that `flatten` gave."""
    if isinstance(blank, bool | int | float):
        return type(blank)(read(path).item())
    children = _children(blank)
    if children is None:
        return blank if blank is None else blank.copy_(read(path))
    restored = {key: restore(child, read, f"{path}/{key}") for key, child in children}
    if isinstance(blank, dict):
        return restored
    return blank if isinstance(blank, Tensor) else type(blank)(restored.values())


def _children(value: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(enumerate(value))
    if hasattr(value, "__tensor_flatten__"):  # torchao's low-bit tensors
        return [(name, getattr(value, name)) for name in value.__tensor_flatten__()[0]]
    return None


def reshard(blank: State, sources: Sequence[tuple[State, torch.Size, slice]]) -> State:
    """Fill `blank` from the given rows of other pieces' states. Low-bit moments are quantised afresh."""
    first, first_shape, _ = sources[0]
    for key, value in first.items():
        if (
            isinstance(value, Tensor)
            and value.shape == first_shape
            and not key.startswith(("qmap", "absmax"))
        ):
            _encode(blank, key, torch.cat([_decode(state, key)[rows] for state, _, rows in sources]))
        elif not isinstance(value, Tensor):
            blank[key] = value
        elif value.ndim == 0:
            blank[key].copy_(value)
    return blank


def _is_bitsandbytes_8bit(state: State, key: str) -> bool:
    return key in ("state1", "state2") and state[key].dtype == torch.uint8


def _decode(state: State, key: str) -> Tensor:
    if _is_bitsandbytes_8bit(state, key):
        scales, code = state[f"absmax{key[-1]}"], state[f"qmap{key[-1]}"]
        codes = state[key].to(scales.device)
        return torch.ops.bitsandbytes.dequantize_blockwise(
            codes, scales, code, _BITSANDBYTES_BLOCK, torch.float32
        )
    return state[key].dequantize() if hasattr(state[key], "__tensor_flatten__") else state[key]


def _encode(state: State, key: str, values: Tensor) -> None:
    if _is_bitsandbytes_8bit(state, key):
        values, scales = torch.ops.bitsandbytes.quantize_blockwise(
            values, state[f"qmap{key[-1]}"], _BITSANDBYTES_BLOCK
        )
        state[f"absmax{key[-1]}"].copy_(scales)
    state[key].copy_(values)
