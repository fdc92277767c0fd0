"""Running a module that treats each token by itself, such as an MLP, on a few tokens at a time."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ft_memory.blocks import Forward, wrap_forward
from ft_memory.fake_tensors import is_fake
from ft_memory.heap import trim_heap


def tile_over_tokens(modules: Iterable[nn.Module], tile_tokens: int) -> None:
    """Hold each module's inner activations for at most `tile_tokens` tokens, in place.

    Backward runs each tile again. A module must take one tensor, shaped (..., tokens, features), and return one.
    It does not combine with `compile_blocks`, which would need a graph for each number of tiles.
    """
    if tile_tokens < 1:
        raise ValueError(f"tile_tokens must be at least 1, not {tile_tokens}.")
    for module in modules:
        wrap_forward(module, functools.partial(_tiled, tile_tokens))


def _tiled(tile_tokens: int, forward: Forward) -> Forward:
    def tiled(module: nn.Module, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        tiles = -(math.prod(hidden.shape[:-1]) // -tile_tokens)
        if tiles <= 1:
            return forward(module, hidden, *args, **kwargs)

        def run(tile: Tensor) -> Tensor:
            # Each tile's small result keeps the heap from shrinking by itself.
            if tile.is_cpu and not is_fake(tile):
                trim_heap()
            return forward(module, tile, *args, **kwargs)

        parts = hidden.chunk(tiles, -2)
        if torch.is_grad_enabled():
            return torch.cat([checkpoint(run, part, use_reentrant=False) for part in parts], -2)
        return torch.cat([run(part) for part in parts], -2)

    return tiled
