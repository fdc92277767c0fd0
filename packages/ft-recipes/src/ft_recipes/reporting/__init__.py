"""A run's report: its curves, its settings and its samples."""

from ft_recipes.reporting.report import held_out_samples, save_report
from ft_recipes.storage.records import is_run

__all__ = ["held_out_samples", "is_run", "save_report"]
