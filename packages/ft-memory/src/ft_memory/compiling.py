"""Compiling block by block: all blocks share their graphs, so the cost does not grow with depth."""

import functools
import importlib.util
import os
import shutil
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ft_memory.blocks import Forward, wrap_forward
from ft_memory.checkpointing import beneath_checkpointing
from ft_memory.precision import has_native_bf16

_SETTINGS = {
    # transformers' layers set a context variable, which need not be set again when they are recomputed.
    "skip_fwd_side_effects_in_bwd_under_checkpoint": True,
    # One run needs up to three graphs, and the limit counts those of every model in the process.
    "recompile_limit": 64,
}
# A norm's or an activation's result is cheaper to make again in backward than to keep, even for a matmul.
_PARTITIONING = {"ban_recompute_materialized_backward": False, "ban_recompute_used_far_apart": False}


def compile_blocks(blocks: Iterable[nn.Module]) -> None:
    """Compile each block's `forward` for inputs of any length. Its hooks stay outside the graph."""
    # Inside a graph, torch 2.11 keeps whatever an autograd function computes, so checkpointing would save nothing.
    wrap = (
        functools.partial(beneath_checkpointing, _at_one_width)
        if torch.__version__ < "2.16"
        else _at_one_width
    )
    for block in blocks:
        wrap_forward(block, wrap)


def _at_one_width(function: Forward) -> Forward:
    """The weights fix the width anyway, and torch 2.11 fails if it learns that only inside an autograd function."""
    graphs = compiled(function)

    def run(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(hidden := args[0], Tensor):
            torch._dynamo.mark_static(hidden, hidden.ndim - 1)
        return graphs(block, *args, **kwargs)

    return run


@functools.cache
def compiled(function: Forward) -> Forward:
    # `fullgraph` turns a graph break, or too many recompilations, into an error instead of eager code.
    # Inductor's own random numbers are not used in recomputed blocks, so checkpointing would change dropout.
    graphs = torch.compile(function, dynamic=True, fullgraph=True, options={"fallback_random": True})

    def run(*args: Any, **kwargs: Any) -> Any:
        with (
            torch._dynamo.config.patch(_SETTINGS),
            torch._functorch.config.patch(_PARTITIONING),
            # Sizes that happen to be equal in the first pass would need a new graph once they differ.
            torch.fx.experimental._config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        ):
            return graphs(*args, **kwargs)

    return run


def compiles_bf16(device: torch.device | str) -> bool:
    """On a GPU without bf16, Inductor skips any graph that so much as reads a bf16 weight."""
    return torch.device(device).type == "cpu" or has_native_bf16(device)


def missing_compiler(device: torch.device | str) -> str | None:
    """What must be installed before `torch.compile` can work on `device`, if anything."""
    kind = torch.device(device).type
    if kind == "cpu":
        compiler = os.environ.get("CXX", {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++"))
        return (
            None
            if shutil.which(compiler)
            else f"a C++ compiler ({compiler} was not found; CXX names another)"
        )
    if kind in ("cuda", "xpu"):
        if importlib.util.find_spec("triton") is None:
            return "the triton package"
        if not any(shutil.which(compiler) for compiler in (os.environ.get("CC", "gcc"), "clang", "cl")):
            return "a C compiler (gcc was not found; CC names another)"
    return None
