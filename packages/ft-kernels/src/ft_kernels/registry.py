"""Putting kernels in front of the operators' references, by name, for as long as they are enabled."""

import contextlib
import functools
import importlib.util
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from ft_kernels.self_check import SelfCheck

Kernel = Callable[..., Any]
"""It takes the operator's arguments, and returns NotImplemented for those that it leaves to the reference."""

# By import path, so that only a GPU imports Triton.
_KERNELS = {
    "cuda": {
        "ft_models::rms_norm": "ft_kernels.gpu.norm:rms_norm",
        "ft_models::add_rms_norm": "ft_kernels.gpu.norm:add_rms_norm",
        "ft_models::rms_norm_backward": "ft_kernels.gpu.norm:rms_norm_backward",
        "ft_models::rotate": "ft_kernels.gpu.norm:rotate",
        "ft_models::rotate_backward": "ft_kernels.gpu.norm:rotate_backward",
        "ft_models::gated": "ft_kernels.gpu.activation:gated",
        "ft_models::gated_backward": "ft_kernels.gpu.activation:gated_backward",
        "ft_memory::cross_entropy": "ft_kernels.gpu.cross_entropy:cross_entropy",
    },
}
OPERATORS = frozenset(name for kernels in _KERNELS.values() for name in kernels)
"""The operators that have a kernel on some device."""

# For the whole process, not a thread: a GPU's backward runs in a thread of torch's own.
_enabled: list[str] = []
_registered: dict[tuple[str, str], torch.library.Library] = {}


def missing(device_type: str) -> str | None:
    """What this machine lacks for kernels on that type of device, if anything."""
    if device_type not in _KERNELS:
        return f"ft has no kernels for {device_type}"
    return None if importlib.util.find_spec("triton") else "the triton package is not installed"


def served(device_type: str) -> frozenset[str]:
    """The operators that have a kernel for that type of device."""
    return frozenset(_KERNELS.get(device_type, ()))


@contextlib.contextmanager
def enabled(device_type: str) -> Iterator[None]:
    """Inside, operators use this type of device's kernels. Put backward inside too. Import the components first."""
    for name in _KERNELS.get(device_type, ()):
        if (name, device_type) not in _registered and _is_defined(name) and not missing(device_type):
            _registered[name, device_type] = _register(name, device_type)
    _enabled.append(device_type)
    try:
        yield
    finally:
        _enabled.remove(device_type)


def enable_in(model: nn.Module, device_type: str) -> None:
    """Make each forward pass of `model` run inside `enabled`."""
    entered: list[contextlib.AbstractContextManager[None]] = []

    def enter(*_: Any) -> None:
        entered.append(enabled(device_type))
        entered[-1].__enter__()

    def leave(*_: Any) -> None:
        if entered:
            entered.pop().__exit__(None, None, None)

    model.register_forward_pre_hook(enter)
    model.register_forward_hook(leave, always_call=True)


def _is_defined(name: str) -> bool:
    namespace, _, operator = name.partition("::")
    return hasattr(getattr(torch.ops, namespace), operator)


def _register(name: str, device_type: str) -> torch.library.Library:
    key, kernel = device_type.upper(), pkgutil.resolve_name(_KERNELS[device_type][name])
    before = torch.library.get_kernel(name, key)
    check = SelfCheck(name, kernel)

    def run(keys: torch.DispatchKeySet, *arguments: Any) -> Any:
        reference = functools.partial(before.call_boxed, keys)
        usable = device_type in _enabled and check.passes(reference, arguments)
        result = kernel(*arguments) if usable else NotImplemented
        return reference(*arguments) if result is NotImplemented else result

    library = torch.library.Library(name.partition("::")[0], "IMPL")
    library.impl(name.partition("::")[2], run, key, with_keyset=True)
    return library
