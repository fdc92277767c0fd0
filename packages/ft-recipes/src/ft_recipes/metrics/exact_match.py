"""Whether each answer is its reference."""

from collections.abc import Sequence

import numpy as np

from ft_recipes.metrics.metric import HEADLINE, Answer, Row, Scores, share


class ExactMatch:
    names = ("exact_match",)

    def __init__(self, rows: Sequence[Row], pattern: str | None) -> None:
        self._rows, self._pattern = rows, pattern
        for row in rows:
            row.reference_part(pattern)

    def score(self, answers: Sequence[Answer]) -> Scores:
        same = [self._matches(answer, row.reference) for answer, row in zip(answers, self._rows, strict=True)]
        flags = np.array(same)
        return Scores({"exact_match": same}, lambda taken: {(HEADLINE, "exact_match"): share(flags[taken])})

    def _matches(self, answer: Answer, reference: Answer) -> bool:
        part = answer.part(self._pattern)
        if part is None:
            return not answer.cut and answer.text.strip() == reference.text.strip()
        same_calls = answer.message.get("tool_calls", []) == reference.message.get("tool_calls", [])
        return part == reference.part(self._pattern) and (same_calls or self._pattern is not None)
