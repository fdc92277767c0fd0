"""Which kernels are switched on. It holds for the process: a GPU's backward runs in a thread of torch's own."""

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Mode:
    device_type: str
    int16: bool


modes: list[Mode] = []
"""One for each `enabled` block that is open. The innermost decides."""


def serves(device_type: str) -> bool:
    return bool(modes) and modes[-1].device_type == device_type


def int16() -> bool:
    return bool(modes) and modes[-1].int16
