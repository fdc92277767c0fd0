"""Products with a weight that is stored in another dtype than the activations, converted a tile at a time."""

import torch
from torch import Tensor

# A converted tile stays in a CPU's last cache and is served from the heap, without page faults.
_CPU_TILE_ELEMENTS = 2**21
_ACCELERATOR_TILE_ELEMENTS = 2**26


def _row_runs(weight: Tensor, dtype: torch.dtype) -> list[slice]:
    elements = _CPU_TILE_ELEMENTS if weight.is_cpu else _ACCELERATOR_TILE_ELEMENTS
    step = len(weight) if weight.dtype == dtype else max(1, elements // weight.shape[1])
    return [slice(start, start + step) for start in range(0, len(weight), step)]


def project(x: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
    """x W^T"""
    out = x.new_empty(len(x), len(weight)) if out is None else out
    for rows in _row_runs(weight, x.dtype):
        torch.mm(x, weight[rows].to(x.dtype).T, out=out[:, rows])
    return out


def input_gradient(grad: Tensor, weight: Tensor) -> Tensor:
    """grad W"""
    out = grad.new_empty(len(grad), weight.shape[1])
    for rows in _row_runs(weight, grad.dtype):
        out.addmm_(grad[:, rows], weight[rows].to(grad.dtype), beta=1 if rows.start else 0)
    return out


def weight_gradient(grad: Tensor, x: Tensor, out: Tensor, *, add: bool) -> Tensor:
    """grad^T x, written or added to `out` with one rounding."""
    if out.dtype == x.dtype:
        return out.addmm_(grad.T, x, beta=int(add))
    for rows in _row_runs(out, x.dtype):
        product = grad[:, rows].T @ x
        out[rows] = product.add_(out[rows]) if add else product
    return out
