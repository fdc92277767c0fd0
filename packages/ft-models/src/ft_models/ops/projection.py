"""Linear layers whose input is cheap to make again, and so need not be kept for backward."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn


def project(layers: Sequence[nn.Module], input: Tensor) -> list[Tensor]:
    """Each layer's output for one input.

    An autograd function may set `ctx.remake` to a function from its saved tensors to its first result. Backward
    then makes that input again. Norms and activations do so, which spares a third of a block's activations.
    """
    # A compiler decides by itself what to keep.
    if torch.compiler.is_compiling() or not hasattr(input.grad_fn, "remake") or input.output_nr:
        return _outputs(layers, input)
    # Only the innermost hooks are called, so any others get their tensors from these.
    outer = torch._C._autograd._top_saved_tensors_default_hooks(False) or (
        Tensor.detach,
        lambda tensor: tensor,
    )
    if getattr(outer[0], "__module__", None) == "torch.utils.checkpoint":  # It makes everything again anyway.
        return _outputs(layers, input)
    remake = _Remake(input, *outer)
    with torch.autograd.graph.saved_tensors_hooks(remake.pack, remake.unpack):
        return _outputs(layers, input)


def saved_tensors(ctx: Any) -> Sequence[Tensor]:
    """For the backward of a function that has `remake`. Hooks then unpack each tensor once for both."""
    if torch.compiler.is_compiling():
        return ctx.saved_tensors
    return vars(ctx).pop("unpacked", None) or ctx.saved_tensors


class _Remake:
    """Saved-tensor hooks that drop one tensor and recompute it. Autograd keeps them, so they must not hold it."""

    def __init__(self, made: Tensor, pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]) -> None:
        self._shape, self._identity = made.shape, _identity(made)
        self._maker: Any = made.grad_fn
        self._pack_other, self._unpack_other = pack, unpack
        self._uses = 0
        self._value: Tensor | None = None

    def pack(self, tensor: Tensor) -> tuple[Any] | None:
        if tensor.shape != self._shape or _identity(tensor) != self._identity:
            return (self._pack_other(tensor),)
        self._uses += 1
        return None

    def unpack(self, saved: tuple[Any] | None) -> Tensor:
        if saved is not None:
            return self._unpack_other(*saved)
        value = self._value
        if value is None:
            self._maker.unpacked = [source.detach() for source in saved_tensors(self._maker)]
            value = self._maker.remake(*self._maker.unpacked)
        self._uses -= 1
        self._value = value if self._uses > 0 else None
        return value


def _identity(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.untyped_storage()._cdata, tensor.stride(), tensor._version


def _outputs(layers: Sequence[nn.Module], input: Tensor) -> list[Tensor]:
    """A layer may offer `forward_together(layers, input)`, to share work with those that have the same input."""
    together = getattr(layers[0], "forward_together", None)
    return [layer(input) for layer in layers] if together is None else together(layers, input)
