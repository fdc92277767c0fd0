"""Choosing an optimizer by name or import path, and checking its options before any weights exist."""

import functools
import inspect
import pkgutil
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ft_memory.optim.piecewise import PiecewiseOptimizer

_ADAMW = "ft_memory.optim.adamw.FusedAdamW"
_PATHS = {
    "adamw": _ADAMW,
    "sgd": "torch.optim.SGD",
    "adamw_8bit": "bitsandbytes.optim.AdamW8bit",
    "paged_adamw_8bit": "bitsandbytes.optim.PagedAdamW8bit",
    "torchao_adamw_8bit": "torchao.optim.AdamW8bit",
    "torchao_adamw_4bit": "torchao.optim.AdamW4bit",
    "torchao_adamw_fp8": "torchao.optim.AdamWFp8",
    "cpu_offload_adamw": _ADAMW,
}


class OptimizerChoice:
    """An optimizer's class with its options. Raises `ValueError` for a wrong name or option."""

    def __init__(self, name: str = "adamw", **options: Any) -> None:
        self.name = name
        self._class = _resolve(name)
        parameters = list(inspect.signature(self._class).parameters.values())[1:]
        known = [parameter.name for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD]
        if len(known) == len(parameters):
            if "weight_decay" not in known and not options.get("weight_decay"):
                options.pop("weight_decay", None)
            for key in options:
                if key not in known:
                    raise ValueError(
                        f"{key} is not an option of {name}. Remove it, or use: {', '.join(known)}"
                    )
        options = {key: tuple(value) if isinstance(value, list) else value for key, value in options.items()}
        self._make: Callable[[list[Tensor]], Optimizer] = functools.partial(self._class, **options)
        try:
            self._make([torch.zeros(2, 2, requires_grad=True)])
            self.elementwise = self._is_elementwise()
        # Each library signals a wrong option with an exception of its own choosing.
        except Exception as error:
            raise ValueError(f"{name} does not work with these options: {error}") from error

    @property
    def compiles(self) -> bool:
        """Whether it needs `torch.compile` to step."""
        return self._class.__module__.startswith("torchao.")

    def _is_elementwise(self) -> bool:
        """Whether stepping a matrix in two halves, one after the other, equals stepping it whole."""
        if self.name in _PATHS or self.compiles:
            return True
        values, *gradients = torch.randn(4, 6, 5, generator=torch.Generator().manual_seed(0)).cumsum(1)
        moves = []
        for starts in ((values.clone(),), tuple(half.clone() for half in values.split(3))):
            parts = [start.requires_grad_() for start in starts]
            with warnings.catch_warnings(action="ignore"):
                optimizer = self._make(parts)
                for gradient in gradients:
                    for part, share in zip(parts, gradient.chunk(len(parts)), strict=True):
                        part.grad = share.clone()
                        optimizer.step()
                        part.grad = None
            moves.append(torch.cat(parts).detach() - values)
        return bool(moves[0].any()) and torch.allclose(*moves, rtol=1e-4, atol=0)

    def build(self, named_parameters: Iterable[tuple[str, Tensor]]) -> Optimizer:
        """An optimizer over those of `named_parameters` that train."""
        trainable = [(name, parameter) for name, parameter in named_parameters if parameter.requires_grad]
        make = functools.partial(PiecewiseOptimizer, make_inner=self._make, elementwise=self.elementwise)
        if self.name == "cpu_offload_adamw":
            from ft_memory.optim.cpu_offload import OffloadedOptimizer

            return OffloadedOptimizer(trainable, make)
        return make(trainable)


def _resolve(name: str) -> type[Optimizer]:
    if name not in _PATHS and "." not in name:
        raise ValueError(f"{name!r} is not an optimizer. Use an import path or one of: {', '.join(_PATHS)}")
    try:
        found = pkgutil.resolve_name(_PATHS.get(name, name))
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f"{name} cannot be imported ({error}). Check the path, or install its package"
        ) from error
    if not (isinstance(found, type) and issubclass(found, Optimizer)):
        raise ValueError(f"{name} is not a torch.optim.Optimizer class")
    if found.__name__ == "CPUOffloadOptimizer":
        raise ValueError(f"{name} wraps another optimizer. Use the name cpu_offload_adamw")
    return found
