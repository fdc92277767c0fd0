"""Measuring what each setting costs and saves, by running the real recipe for a few steps."""

from ft_recipes.profiling.comparing import Comparison, compare
from ft_recipes.profiling.report import Profile, Row, read_profile
from ft_recipes.profiling.sweep import Sweep, profile

__all__ = ["Comparison", "Profile", "Row", "Sweep", "compare", "profile", "read_profile"]
