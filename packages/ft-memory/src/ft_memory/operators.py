"""Defining an operator by its plain torch reference, so that another package can register a faster kernel for it."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Reference = TypeVar("Reference", bound=Callable[..., Any])

# Not `torch.library.custom_op`: its first call imports the compiler, which takes 150 MB and seconds.
_library = torch.library.Library("ft_memory", "DEF")


def operator(schema: str, reference: Reference, shapes: Callable[..., Any] = lambda *_: None) -> Reference:
    """`shapes` gives empty results for the same arguments. The operator has no gradient of its own."""
    name = _library.define(schema)
    _library.impl(name, reference, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ft_memory::{name}", shapes, lib=_library)
    return cast(Reference, getattr(torch.ops.ft_memory, name).default)
