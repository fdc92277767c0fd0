"""Products with a weight that is stored in another dtype than the activations, converted a tile at a time."""

import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from ft_memory.operators import operator

# A converted tile stays in a CPU's last cache and is served from the heap, without page faults.
_CPU_TILE_ELEMENTS = 2**22
_ACCELERATOR_TILE_ELEMENTS = 2**26
_FEWEST_SPLIT_TOKENS = 16
_scratch = threading.local()


def _tile(like: Tensor, dtype: torch.dtype) -> Tensor:
    """Room for one tile, valid until the next call. On a CPU it is reused, and so already in the cache."""
    size = like.numel() * dtype.itemsize
    if not like.is_cpu or size > 4 * _CPU_TILE_ELEMENTS:
        return like.new_empty(like.shape, dtype=dtype)
    if len(getattr(_scratch, "bytes", ())) < size:
        with torch.inference_mode(False):
            _scratch.bytes = torch.empty(4 * _CPU_TILE_ELEMENTS, dtype=torch.uint8, device="cpu")
    return _scratch.bytes[:size].view(dtype).view(like.shape)


def converted(rows: Tensor, dtype: torch.dtype) -> Tensor:
    return rows if rows.dtype == dtype else _tile(rows, dtype).copy_(rows)


def _row_runs(weight: Tensor, dtype: torch.dtype) -> Sequence[slice]:
    elements = _CPU_TILE_ELEMENTS if weight.is_cpu else _ACCELERATOR_TILE_ELEMENTS
    step = len(weight) if weight.dtype == dtype else max(1, elements // weight.shape[1])
    step -= step % 256 if 256 < step < len(weight) else 0  # Divides among threads.
    return [slice(start, start + step) for start in range(0, len(weight), step)]


def project(x: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
    """The forward product, x W^T."""
    out = x.new_empty(len(x), len(weight)) if out is None else out
    _project_into(x, weight, out)
    return out


def input_gradient(grad: Tensor, weight: Tensor) -> Tensor:
    """The input's gradient, grad W."""
    out = grad.new_empty(len(grad), weight.shape[1])
    _input_gradient_into(grad, weight, out)
    return out


def weight_gradient(grad: Tensor, x: Tensor, out: Tensor, *, add: bool) -> Tensor:
    """The weight's gradient, grad^T x, written or added to `out` with one rounding."""
    _weight_gradient_into(grad, x, out, add)
    return out


def _project(x: Tensor, weight: Tensor, out: Tensor) -> None:
    for rows in _row_runs(weight, x.dtype):
        _multiply(x, converted(weight[rows], x.dtype), out[:, rows])


def _multiply(x: Tensor, tile: Tensor, out: Tensor) -> None:
    """With few tokens and many rows, a CPU is 1.5 times as fast if each thread gets its own rows."""
    threads = torch.get_num_threads()
    few_tokens = _FEWEST_SPLIT_TOKENS <= len(x) <= len(tile) // 8
    if (
        not (x.is_cpu and threads > 1 and few_tokens)
        or len(tile) % threads
        or len(tile) * len(x) > _CPU_TILE_ELEMENTS
    ):
        torch.mm(x, tile.T, out=out)
        return
    parts = torch.bmm(x.expand(threads, -1, -1), tile.unflatten(0, (threads, -1)).mT)
    out.unflatten(1, (threads, -1)).copy_(parts.transpose(0, 1))


def _input_gradient(grad: Tensor, weight: Tensor, out: Tensor) -> None:
    for rows in _row_runs(weight, grad.dtype):
        out.addmm_(grad[:, rows], converted(weight[rows], grad.dtype), beta=1 if rows.start else 0)


def _weight_gradient(grad: Tensor, x: Tensor, out: Tensor, add: bool) -> None:
    if out.dtype == x.dtype:
        out.addmm_(grad.T, x, beta=int(add))
        return
    for rows in _row_runs(out, x.dtype):
        tile = converted(out[rows], x.dtype) if add else _tile(out[rows], x.dtype)
        out[rows] = tile.addmm_(grad[:, rows].T, x, beta=int(add))


_project_into = operator("project_into(Tensor x, Tensor weight, Tensor(a!) out) -> ()", _project)
_input_gradient_into = operator(
    "input_gradient_into(Tensor grad, Tensor weight, Tensor(a!) out) -> ()", _input_gradient
)
_weight_gradient_into = operator(
    "weight_gradient_into(Tensor grad, Tensor x, Tensor(a!) out, bool add) -> ()", _weight_gradient
)
