"""Stochastic rounding to bf16, so that updates below its resolution add up instead of vanishing."""

import functools
import zlib

import torch
from torch import Tensor

_PERIOD = 2**16


def chunk_elements(device: torch.device) -> int:
    """What fits a CPU's cache, or keeps a GPU busy."""
    return 2**18 if device.type == "cpu" else 2**23


@functools.cache
def noise_on(device: torch.device) -> Tensor:
    """Every 16-bit value once, shuffled, repeated. Drawing fresh numbers would cost more than the step."""
    period = torch.randperm(
        _PERIOD, generator=torch.Generator().manual_seed(0), dtype=torch.int32, device="cpu"
    )
    return period.to(device).repeat(chunk_elements(device) // _PERIOD + 1)


def round_into(target: Tensor, wide: Tensor, draw: str, offset: int) -> None:
    """Round fp32 `wide` stochastically into bf16 `target`. `wide` is overwritten on the way.

    An element's noise depends only on `draw` and its index plus `offset`. The result is therefore the same
    in any order of updates, on any number of processes and after a resume.
    """
    round_with(target, wide, noise_on(wide.device), noise_start(draw, offset))


def noise_start(draw: str, offset: int) -> int:
    # A checksum alone is linear, and would give consecutive steps related noise.
    return ((zlib.crc32(draw.encode()) * 0x9E3779B97F4A7C15 >> 40) + offset) % _PERIOD


def round_with(target: Tensor, wide: Tensor, noise: Tensor, start: int) -> None:
    for bits in wide.view(-1).view(torch.int32).split(len(noise) - _PERIOD):
        bits.add_(noise[start : start + len(bits)]).bitwise_and_(-_PERIOD)
    target.copy_(wide)
