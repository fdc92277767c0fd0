"""Amounts of memory as users write and read them."""

import re

_UNITS = {"": 1, "k": 1000, "m": 1000**2, "g": 1000**3, "t": 1000**4}
_UNITS |= {f"{prefix}i": 1024**power for power, prefix in enumerate("kmgt", 1)}
_SMALLEST = 2**20


def parse_size(text: str) -> int:
    """12GiB, 1.5 GB, 900MiB or a number of bytes."""
    match = re.fullmatch(r"(\d+(?:\.\d*)?)\s*([kmgt]i?)?b?", text.strip().lower())
    size = int(float(match[1]) * _UNITS[match[2] or ""]) if match else 0
    if size < _SMALLEST:
        raise ValueError("should be an amount with its unit, such as 12GiB or 900MB")
    return size


def gib(size: float) -> str:
    return f"{size / 2**30:.2f} GiB"
