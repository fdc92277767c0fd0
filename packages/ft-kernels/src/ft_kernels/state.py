"""Which kernels are switched on. It holds for the process: a GPU's backward runs in a thread of torch's own."""

from typing import NamedTuple


class Mode(NamedTuple):
    device_type: str
    int16: bool


modes: list[Mode] = []
"""One for each `enabled` block that is open. The innermost decides."""


def serves(device_type: str) -> bool:
    return bool(modes) and modes[-1].device_type == device_type


def int16() -> bool:
    return bool(modes) and modes[-1].int16
