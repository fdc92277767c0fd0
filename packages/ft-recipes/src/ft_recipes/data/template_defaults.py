"""From the template kwargs of a run's rows to those that its result is prompted with."""

import json
import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

logger = logging.getLogger(__name__)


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

    def as_json(self) -> dict[str, Any]:
        return {"rows": self._rows, "counts": self._counts}


def template_defaults(counts: Iterable[Mapping[str, Any]], switch: str | None) -> dict[str, Any]:
    """What all conversations have in common and, of the thinking switch, what most have."""
    rows, total = 0, Counter[str]()
    for each in counts:
        rows += each["rows"]
        total.update(each["counts"])
    defaults = {}
    for setting, count in total.items():
        name, value = json.loads(setting)
        is_default = count == rows or (name == switch and 2 * count > rows)
        if is_default:
            defaults[name] = value
        if is_default or name == switch:
            logger.info(
                "%s of %s conversations are trained with %s=%s. By default, the result is prompted %s it.",
                *(
                    f"{count:,}",
                    f"{rows:,}",
                    name,
                    json.dumps(value)[:60],
                    "with" if is_default else "without",
                ),
            )
    return defaults
