"""95% confidence intervals, for one model's figures and for the difference between two models'."""

import math
from collections.abc import Callable, Iterable
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ft_recipes.metrics.metric import Indices, Key, Ratio

_TAIL = 0.025
_Z = NormalDist().inv_cdf(1 - _TAIL)
_RESAMPLES = 2000
Figures = Callable[[Indices], dict[Key, Ratio]]
Estimate = dict[str, Any]
"""`value`, `low` and `high`, which are None where no row counts."""


def wilson(successes: float, trials: float) -> tuple[float, float]:
    centre = (successes + _Z**2 / 2) / (trials + _Z**2)
    reach = _Z * math.sqrt(successes * (trials - successes) / trials + _Z**2 / 4) / (trials + _Z**2)
    return centre - reach if successes else 0.0, centre + reach if successes < trials else 1.0


def estimates(figures: Figures, rows: int) -> dict[Key, Estimate]:
    """Wilson's interval for a share, and the bootstrap's for any other figure."""
    ratios = figures(np.arange(rows))
    found = _bootstrap(ratios, lambda taken: _values(figures(taken)), rows)
    for key, (total, over, is_share) in ratios.items():
        if is_share and over:
            found[key]["low"], found[key]["high"] = wilson(total, over)
    return found


def differences(figures: Figures, of_base: Figures, rows: int) -> dict[Key, Estimate]:
    """Paired: each resample takes the same rows for both models, so that the rows' own difficulty cancels."""
    keys = figures(np.arange(rows))
    return _bootstrap(keys, lambda taken: _values(figures(taken)) - _values(of_base(taken)), rows)


def _values(ratios: dict[Key, Ratio]) -> NDArray[np.float64]:
    return np.array([total / over if over else math.nan for total, over, _ in ratios.values()])


def _bootstrap(
    keys: Iterable[Key], statistic: Callable[[Indices], NDArray[np.float64]], rows: int
) -> dict[Key, Estimate]:
    """The percentile bootstrap over rows. Its seed is fixed, so the same answers give the same interval."""
    draw = np.random.default_rng(0)
    resampled = np.stack([statistic(draw.integers(rows, size=rows)) for _ in range(_RESAMPLES)], axis=1)
    found = {}
    for key, value, samples in zip(keys, statistic(np.arange(rows)).tolist(), resampled, strict=True):
        found[key] = dict.fromkeys(("value", "low", "high"))
        if not math.isnan(value):
            low, high = np.nanquantile(samples, [_TAIL, 1 - _TAIL]).tolist()
            found[key] = {"value": value, "low": low, "high": high}
    return found
