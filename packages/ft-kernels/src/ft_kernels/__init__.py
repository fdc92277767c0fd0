"""Faster kernels for the operators that ft's components define. Without them, each runs its plain reference."""

from ft_kernels.registry import POINTWISE, enable_in, enabled, missing

__all__ = ["POINTWISE", "enable_in", "enabled", "missing"]
