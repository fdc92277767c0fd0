"""Stochastic rounding to a narrower dtype, which keeps changes that are smaller than its steps."""

import zlib

import torch
from torch import Tensor

_CHUNK_ELEMENTS = 2**18


@torch.no_grad()
def round_stochastically(tensor: Tensor, dtype: torch.dtype, seed: str) -> Tensor:
    """`tensor` in `dtype`: each value becomes one of its two neighbours there, and is right on average.

    A base weight lies on bf16's grid, so rounding to the nearest would undo every change below half a step.
    Values that `dtype` holds stay exact. The draws depend on `seed`, such as the tensor's name.
    """
    if torch.promote_types(tensor.dtype, dtype) == dtype or not tensor.is_floating_point():
        return tensor.to(dtype)
    generator = torch.Generator(tensor.device).manual_seed(zlib.crc32(seed.encode()))
    rounded = tensor.to(dtype, memory_format=torch.contiguous_format)
    chunks = (each.reshape(-1).split(_CHUNK_ELEMENTS) for each in (tensor, rounded))
    for exact, nearest in zip(*chunks, strict=True):
        error = exact.float() - nearest
        if error.any():
            other = torch.nextafter(nearest, (error.sign() * torch.inf).to(dtype))
            # Not a number where there is no error or no finite neighbour, and then the nearest stays.
            chance = error / (other.float() - nearest)
            draws = torch.rand(len(chance), generator=generator, device=chance.device, dtype=chance.dtype)
            torch.where(draws < chance, other, nearest, out=nearest)
    return rounded
