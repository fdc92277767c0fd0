"""The longest row that fits a budget, when every row of a step is that long."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import ft_models
from ft_recipes.planning.request import Choice, PlanRequest
from ft_recipes.planning.search import MARGIN, choose, fits, leanest

Limit = Literal["memory", "context", "tracing"]

_GRAIN, _PRECISION = 16, 1.02
# A model from transformers may make a mask of rows by rows, which is real memory even in a trace.
_MOST_FOREIGN_TOKENS = 2**14


class LongestRow(NamedTuple):
    tokens: int
    choice: Choice
    limit: Limit


def longest_row(
    with_rows: Callable[[int], PlanRequest], architecture: ft_models.Architecture, context: int, start: int
) -> LongestRow | None:
    """It fits, and unless the limit is another than memory, one 2% or 16 tokens longer does not."""
    most = context if architecture.capabilities.linear_memory else min(context, _MOST_FOREIGN_TOKENS)
    request = with_rows(most)
    lean = leanest(request)
    if fits(lean.peak, request.budget):
        return LongestRow(most, choose(request), "context" if most == context else "tracing")

    found, fitting, too_long = None, 0, most
    earlier, length = (most, lean.peak), min(start, most // 2)
    while (least := _just_above(fitting)) < too_long:
        length = max(least, min(length, int(too_long / _PRECISION)) // _GRAIN * _GRAIN)
        lean = leanest(with_rows(length))
        if fits(lean.peak, request.budget):
            found, fitting = LongestRow(length, lean, "memory"), length
        else:
            too_long = length
        reached = _extended(earlier, (length, lean.peak), request.budget * (1 - MARGIN))
        earlier = length, lean.peak
        # The peak moves between the parts of a pass as rows grow, so the line can mislead.
        length = (fitting + too_long) // 2 if reached is None or reached >= too_long else reached
    return found


def _just_above(length: int) -> int:
    return max(length + _GRAIN, int(length * _PRECISION) // _GRAIN * _GRAIN)


def _extended(first: tuple[int, int], second: tuple[int, int], room: float) -> int | None:
    """Where the line through two lengths and their peaks reaches `room`."""
    slope = (second[1] - first[1]) / (second[0] - first[0])
    return int(second[0] + (room - second[1]) / slope) if slope > 0 else None
