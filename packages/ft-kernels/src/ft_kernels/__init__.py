"""Faster kernels for the operators that ft's components define. Without them, each runs its plain reference."""

from ft_kernels.registry import OPERATORS, enable_in, enabled, missing, served

__all__ = ["OPERATORS", "enable_in", "enabled", "missing", "served"]
