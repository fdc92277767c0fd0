"""The mean of a user's function."""

import copy
from collections.abc import Sequence

import numpy as np

from ft_recipes.metrics.metric import HEADLINE, Answer, Indices, Key, Ratio, Row, Scores, share
from ft_recipes.user_functions import Completion, UserFunction

_ROWS_TRIED, _ROWS_AT_ONCE = 4, 64


class FunctionMetric:
    def __init__(self, rows: Sequence[Row], given: str) -> None:
        self._rows, self._function = rows, UserFunction.load(given)
        self.names = (self._function.name,)
        # Every call has every column, also where none of its own rows does.
        self._columns = dict.fromkeys(name for row in rows for name in row.columns)
        self._function([self._completion(row, row.reference) for row in rows[:_ROWS_TRIED]])

    def score(self, answers: Sequence[Answer]) -> Scores:
        scores: list[float | None] = []
        for start in range(0, len(answers), _ROWS_AT_ONCE):
            some = slice(start, start + _ROWS_AT_ONCE)
            scores += self._function(list(map(self._completion, self._rows[some], answers[some])))
        values, is_share = np.array(scores, dtype=float), set(scores) <= {0, 1, None}

        def figures(taken: Indices) -> dict[Key, Ratio]:
            scored = values[taken][~np.isnan(values[taken])]
            mean = share(scored == 1) if is_share else Ratio(scored.sum(), len(scored))
            return {(HEADLINE, self._function.name): mean}

        return Scores({self._function.name: scores}, figures)

    def _completion(self, row: Row, answer: Answer) -> Completion:
        """A copy, so that nothing that a function does to it changes another figure."""
        completion = answer.text if isinstance(row.prompt, str) else [{"role": "assistant", **answer.message}]
        columns = {"reference": row.reference.shown, **self._columns, **row.columns}
        return copy.deepcopy(Completion(row.place, row.prompt, completion, answer.ids, columns))
