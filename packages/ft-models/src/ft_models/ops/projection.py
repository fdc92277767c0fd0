"""Linear layers whose input is cheap to make, and so need not be kept for backward."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn


def project(layers: Sequence[nn.Module], make: Callable[..., Tensor], *sources: Tensor) -> list[Tensor]:
    """Each layer's output for the input `make(*sources)`, which backward makes again.

    A norm or an activation saves its sources anyway, so this spares a third of a block's activations.
    """
    made = make(*sources)
    # A compiler decides by itself what to keep.
    if not torch.is_grad_enabled() or torch.compiler.is_compiling() or not _repeatable(make):
        return _outputs(layers, made)
    # Checkpointing and offloading decide about saved tensors by hooks too, and only the innermost are called.
    if torch._C._autograd._top_saved_tensors_default_hooks(False) is not None:
        return _outputs(layers, made)
    remake = _Remake(made, make, sources)
    with torch.autograd.graph.saved_tensors_hooks(remake.pack, remake.unpack):
        return _outputs(layers, made)


def _repeatable(make: Callable[..., Tensor]) -> bool:
    """Whether backward may call `make` again: not if it has hooks, or weights swapped in by `functional_call`."""
    if not isinstance(make, nn.Module):
        return True
    own = all(isinstance(weight, nn.Parameter) for weight in make._parameters.values())
    return own and not (make._forward_hooks or make._forward_pre_hooks)


class _Remake:
    """Saved-tensor hooks that drop one tensor and recompute it. Autograd keeps them, so they must not hold it."""

    def __init__(self, made: Tensor, make: Callable[..., Tensor], sources: Sequence[Tensor]) -> None:
        self._shape, self._identity = made.shape, _identity(made)
        self._make, self._sources = make, sources
        self._uses = 0
        self._value: Tensor | None = None

    def pack(self, tensor: Tensor) -> Tensor | None:
        if tensor.shape != self._shape or _identity(tensor) != self._identity:
            return tensor.detach()
        self._uses += 1
        return None

    def unpack(self, saved: Tensor | None) -> Tensor:
        if saved is not None:
            return saved
        with torch.no_grad():
            value = self._make(*self._sources) if self._value is None else self._value
        self._uses -= 1
        self._value = value if self._uses > 0 else None
        return value


def _identity(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.untyped_storage()._cdata, tensor.stride(), tensor._version


def _outputs(layers: Sequence[nn.Module], input: Tensor) -> list[Tensor]:
    """A layer may offer `forward_together(layers, input)`, to share work with those that have the same input."""
    together = getattr(layers[0], "forward_together", None)
    return [layer(input) for layer in layers] if together is None else together(layers, input)
