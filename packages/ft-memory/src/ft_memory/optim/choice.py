"""Choosing an optimizer by name or import path, and checking its options before any weights exist."""

import contextlib
import functools
import inspect
import pkgutil
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ft_memory.optim.piecewise import PiecewiseOptimizer
from ft_memory.optim.traced import TracedOptimizer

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
        options = _checked_options(name, self._class, options)
        self._make: Callable[[list[Tensor]], Optimizer] = functools.partial(self._class, **options)
        with self._explained(f"the options {options}"):
            self._make([torch.zeros(2, 2, requires_grad=True)])
            self.elementwise = self._is_elementwise()

    def check(self, parameters: Iterable[Tensor]) -> None:
        """Raise `ValueError` if it cannot train tensors shaped like these, which may be on the meta device."""
        dimensions = {parameter.ndim for parameter in parameters if parameter.requires_grad}
        with self._explained("this model"):
            self._make([torch.zeros([2] * count, requires_grad=True) for count in dimensions])

    @contextlib.contextmanager
    def _explained(self, what: str) -> Iterator[None]:
        try:
            yield
        # Each library signals a wrong option with an exception of its own choosing.
        except Exception as error:
            raise ValueError(f"{self.name} does not work with {what}: {error}") from error

    @property
    def compiles(self) -> bool:
        """Whether the optimizer needs `torch.compile` to step."""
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
        return bool(moves[0].any()) and torch.allclose(moves[0], moves[1], rtol=1e-4, atol=0)

    def state_bytes(self, device_type: str) -> dict[torch.dtype, float]:
        """How much of the device's memory its state takes for one weight of each dtype."""
        dtypes = torch.float32, torch.bfloat16
        if self.name == "cpu_offload_adamw" or ("paged" in self.name.lower() and device_type != "cpu"):
            return dict.fromkeys(dtypes, 0.0)
        if self.compiles:  # A trial step would take a compilation. Each block of a moment also has a scale.
            sizes = {"AdamW4bit": 1 + 8 / 128, "Adam4bit": 1 + 8 / 128, "_AdamW": 8.0}
            return dict.fromkeys(dtypes, sizes.get(self._class.__name__, 2 + 8 / 256))
        measured = {}
        for dtype in dtypes:
            weight = torch.nn.Parameter(torch.ones(256, 256, dtype=dtype))
            weight.grad = torch.ones_like(weight)
            with warnings.catch_warnings(action="ignore"):
                optimizer = self.build([("weight", weight)])
                optimizer.step()
            state: dict[str, Tensor] = optimizer.state_dict()
            measured[dtype] = sum(tensor.nbytes for tensor in state.values()) / weight.numel()
        return measured

    @staticmethod
    def traced(parameters: Iterable[Tensor], state_bytes: dict[torch.dtype, float]) -> Optimizer:
        """A stand-in for `trace_memory`, which takes the memory of the real optimizer and changes no weight."""
        return TracedOptimizer(
            [parameter for parameter in parameters if parameter.requires_grad], state_bytes
        )

    def build(self, named_parameters: Iterable[tuple[str, Tensor]]) -> Optimizer:
        """An optimizer over those of `named_parameters` that train."""
        trainable = [(name, parameter) for name, parameter in named_parameters if parameter.requires_grad]
        make = functools.partial(PiecewiseOptimizer, make_inner=self._make, elementwise=self.elementwise)
        if self.name == "cpu_offload_adamw":
            from ft_memory.optim.cpu_offload import OffloadedOptimizer

            return OffloadedOptimizer(trainable, make)
        return make(trainable)


def _checked_options(name: str, optimizer: type[Optimizer], options: dict[str, Any]) -> dict[str, Any]:
    parameters = list(inspect.signature(optimizer).parameters.values())[1:]
    defaults = {each.name: each.default for each in parameters if each.kind != each.VAR_KEYWORD}
    takes_anything = len(defaults) < len(parameters)
    checked = {}
    for key, value in options.items():
        if key not in defaults and not takes_anything:
            if key == "weight_decay" and not value:
                continue
            raise ValueError(f"{key} is not an option of {name}. Remove it, or use: {', '.join(defaults)}")
        # Any text counts as true, "no" and "off" included.
        default = defaults.get(key)
        is_switch = isinstance(default, bool) or str(value).lower() in ("yes", "no", "on", "off")
        if isinstance(value, str) and (is_switch or isinstance(default, int | float)):
            raise ValueError(f"{key} is not {'true or false' if is_switch else 'a number'}, but {value!r}")
        checked[key] = tuple(value) if isinstance(value, list) else value
    return checked


def _resolve(name: str) -> Any:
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
