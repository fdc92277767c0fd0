"""Weights as a stream of (name, tensor): read from safetensors files, and written into a model."""

import json
import math
import mmap
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from ft_models.errors import ModelError
from ft_models.hub import INDEX_FILE, SINGLE_FILE, read_json

_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class _Entry(NamedTuple):
    file: Path
    start: int
    shape: tuple[int, ...]
    dtype: str

    def read(self) -> Tensor:
        # A mapping of its own, so that its pages leave resident memory with the tensor. safetensors maps
        # the whole file as writable, which Linux refuses for a file larger than memory.
        dtype, skew = _DTYPES[self.dtype], self.start % mmap.ALLOCATIONGRANULARITY
        size = math.prod(self.shape) * dtype.itemsize
        with self.file.open("rb") as file:
            mapping = mmap.mmap(file.fileno(), skew + size, access=mmap.ACCESS_COPY, offset=self.start - skew)
        raw = torch.frombuffer(mapping, dtype=torch.uint8, offset=skew)
        return (raw.clone() if skew % dtype.itemsize else raw).view(dtype).view(self.shape)


class Weights:
    """A folder's weights, checked from the files' headers against the names and shapes of `model`."""

    def __init__(self, folder: str | Path, model: nn.Module) -> None:
        self.files = _weight_files(Path(folder))
        self._entries = _read_headers(self.files)
        expected = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
        if _HEAD not in expected:
            self._drop_tied_head(folder)
        found = {name: entry.shape for name, entry in self._entries.items()}
        problems = [
            *(f"{name} is missing" for name in expected if name not in found),
            *(f"{name} is not part of the model" for name in found if name not in expected),
            *(
                f"{name} is {found[name]} and should be {shape}"
                for name, shape in expected.items()
                if found.get(name, shape) != shape
            ),
            *(
                f"{name} is stored as {e.dtype}"
                for name, e in self._entries.items()
                if e.dtype not in _DTYPES
            ),
        ]
        if problems:
            raise ModelError(
                f"The weights in {folder} do not fit its config.json: {_first_few(problems)}. "
                "Use the config.json that was published with them."
            )

    def _drop_tied_head(self, folder: str | Path) -> None:
        head = self._entries.pop(_HEAD, None)
        if head is None:
            return
        embedding = self._entries.setdefault(_EMBEDDING, head)
        readable = {embedding.dtype, head.dtype} <= _DTYPES.keys()
        if embedding is not head and readable and not torch.equal(embedding.read(), head.read()):
            raise ModelError(
                f"{folder}: config.json says tie_word_embeddings, but {_HEAD} differs from {_EMBEDDING}. "
                "Set tie_word_embeddings to false."
            )

    @property
    def dtype(self) -> torch.dtype:
        """What the largest tensor is stored in, which config.json does not always tell truly."""
        return _DTYPES[max(self._entries.values(), key=lambda entry: math.prod(entry.shape)).dtype]

    def __getitem__(self, name: str) -> Tensor:
        """A view of the file: only the parts that are used get read."""
        return self._entries[name].read()

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        # Largest first, while the model they are copied into is still empty.
        for name in sorted(self._entries, key=lambda name: -math.prod(self._entries[name].shape)):
            yield name, self[name]


def _weight_files(folder: Path) -> list[Path]:
    if (folder / SINGLE_FILE).exists():
        return [folder / SINGLE_FILE]
    if not (folder / INDEX_FILE).exists():
        raise ModelError(
            f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}. Weights in .bin or .pth files are pickles "
            "and are never opened; save the model again with transformers' `save_pretrained`."
        )
    shards = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(shards, dict) or any(Path(str(name)).name != name for name in shards.values()):
        raise ModelError(
            f"{folder / INDEX_FILE}: weight_map must map each tensor to a file in the same folder."
        )
    return [folder / name for name in sorted(set(shards.values()))]


def _read_headers(files: list[Path]) -> dict[str, _Entry]:
    entries: dict[str, _Entry] = {}
    for file in files:
        try:
            # Opening checks that the header is sound and accounts for every byte of the file.
            with safe_open(file, "numpy"), file.open("rb") as stream:
                header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
                body = stream.tell()
        except (OSError, SafetensorError) as error:
            raise ModelError(f"{file} cannot be read ({error}). Download the model again.") from error
        for name, entry in header.items():
            if name in entries:
                raise ModelError(f"{name} is in both {entries[name].file} and {file}. Download again.")
            # Early Llama files hold a table that is computed from config.json.
            if name != "__metadata__" and not name.endswith("rotary_emb.inv_freq"):
                start = body + entry["data_offsets"][0]
                entries[name] = _Entry(file, start, tuple(entry["shape"]), entry["dtype"])
    return entries


def allocate(model: nn.Module, device: torch.device | str) -> None:
    """Give uninitialised memory on `device` to each parameter that is still on the meta device."""
    for module in model.modules():
        parameters = list(module.parameters(recurse=False))
        if any(parameter.is_meta for parameter in parameters):
            module._apply(lambda tensor: _allocated(tensor, device), recurse=False)


def _allocated(tensor: Tensor, device: torch.device | str) -> Tensor:
    if not tensor.is_meta:
        return tensor
    if type(tensor) in (Tensor, nn.Parameter):  # `empty_like` of a meta tensor imports sympy.
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    return torch.empty_like(tensor, device=device)


@torch.no_grad()
def fill(
    model: nn.Module,
    weights: Iterable[tuple[str, Tensor]],
    *,
    filled: Collection[str] = (),
    local: Callable[[Tensor], Tensor] = lambda parameter: parameter,
) -> None:
    """Copy `weights` into the model, and check that each parameter was written exactly once.

    `filled` names parameters that already have their values. `local` gives the part of a parameter
    that this process holds.
    """
    waiting = {name: parameter for name, parameter in model.named_parameters() if name not in filled}
    for name, tensor in weights:
        if name not in waiting:
            raise ModelError(f"{name} is not a parameter of the model, or was given twice.")
        target = local(waiting.pop(name))
        if target.shape != tensor.shape:
            raise ModelError(f"{name} is {tuple(tensor.shape)} and should be {tuple(target.shape)}.")
        target.copy_(tensor)
    if waiting:
        raise ModelError(f"No weights were given for {_first_few(list(waiting))}.")


def _first_few(items: list[str]) -> str:
    return "; ".join(items[:3]) + (f"; and {len(items) - 3} more" if len(items) > 3 else "")
