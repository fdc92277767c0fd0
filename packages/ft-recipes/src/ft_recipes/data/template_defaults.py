"""From the template kwargs of a run's rows to those that its result is prompted with."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any


class KwargsCount:
    """How many conversations have each value. Lists and objects are a row's own matter, such as its documents."""

    def __init__(self) -> None:
        self._rows = 0
        self._counts: Counter[str] = Counter()

    def add(self, kwargs: Mapping[str, Any]) -> None:
        for name, value in kwargs.items():
            if isinstance(value, str | int | float):
                setting = json.dumps([name, value])
                # Any other value cannot be every row's, nor the two of a switch.
                if not self._rows or setting in self._counts or len(str(value)) <= len("false"):
                    self._counts[setting] += 1
        self._rows += 1

    def merge(self, other: Mapping[str, Any]) -> None:
        """`other` is another count's `as_json`."""
        self._rows += other["rows"]
        self._counts.update(other["counts"])

    def as_json(self) -> dict[str, Any]:
        return {"rows": self._rows, "counts": self._counts}


def template_defaults(
    datasets: Iterable[tuple[Mapping[str, Any], float]], switch: str | None
) -> dict[str, Any]:
    """What all conversations have in common and, of the thinking switch, what most of an epoch's have.

    Each dataset is its `KwargsCount.as_json`, and how often an epoch repeats it.
    """
    rows, total = 0.0, defaultdict[str, float](float)
    for each, repeats in datasets:
        rows += each["rows"] * repeats
        for setting, count in each["counts"].items():
            total[setting] += count * repeats
    settings = ((json.loads(setting), count) for setting, count in total.items())
    return {
        name: value
        for (name, value), count in settings
        if count == rows or (name == switch and 2 * count > rows)
    }
