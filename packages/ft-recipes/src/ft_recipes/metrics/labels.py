"""A classifier's figures: accuracy, each class's precision, recall and F1, and the confusion table."""

from collections.abc import Sequence

import numpy as np

from ft_recipes.errors import InputError
from ft_recipes.metrics.metric import HEADLINE, Answer, Indices, Key, Ratio, Row, Scores, share

_MOST_CLASSES = 500


class Labels:
    """The classes are the references. Any other answer is wrong, and counts against no class's precision."""

    names = ("accuracy", "macro_f1")

    def __init__(self, rows: Sequence[Row], pattern: str | None) -> None:
        references = [_called(row.reference, pattern) or row.reference_part(pattern) for row in rows]
        self._pattern, self._labels = pattern, sorted(set(references))
        if len(self._labels) > _MOST_CLASSES:
            raise InputError(
                f"f1 takes up to {_MOST_CLASSES} labels, and the rows have {len(self._labels):,} different answers. "
                "Pick the label out of each with answer_pattern, or use exact_match."
            )
        self._numbers: dict[str | None, int] = {label: n for n, label in enumerate(self._labels)}
        self._true = np.array([self._numbers[each] for each in references])

    def score(self, answers: Sequence[Answer]) -> Scores:
        size = len(self._labels)
        said = (_called(answer, self._pattern) or answer.part(self._pattern) for answer in answers)
        given = np.array([self._numbers.get(label, size) for label in said])
        counts = np.zeros((size, size + 1), dtype=np.int64)
        np.add.at(counts, (self._true, given), 1)
        confusion = {
            "labels": self._labels,
            "counts": counts[:, :size].tolist(),
            "no_label": counts[:, size].tolist(),
        }
        return Scores(
            {"accuracy": (given == self._true).tolist()},
            lambda taken: self._figures(self._true[taken], given[taken]),
            {"confusion": confusion},
        )

    def _figures(self, true: Indices, given: Indices) -> dict[Key, Ratio]:
        size = len(self._labels)
        right, rows, answered = (
            np.bincount(each, minlength=size)[:size] for each in (true[true == given], true, given)
        )
        # A resample may lack a rare class, which then has no F1 to average.
        f1 = 2 * right[rows > 0] / (rows + answered)[rows > 0]
        figures: dict[Key, Ratio] = {
            (HEADLINE, "accuracy"): share(true == given),
            (HEADLINE, "macro_f1"): Ratio(f1.sum(), len(f1)),
        }
        for label, hits, own, said in zip(
            self._labels, right.tolist(), rows.tolist(), answered.tolist(), strict=True
        ):
            figures["classes", label, "precision"] = Ratio(hits, said, is_share=True)
            figures["classes", label, "recall"] = Ratio(hits, own, is_share=True)
            figures["classes", label, "f1"] = Ratio(2 * hits, own + said)
        return figures


def _called(answer: Answer, pattern: str | None) -> str:
    """The label of an answer that calls tools is their names, unless a pattern picks it from the text."""
    calls = answer.message.get("tool_calls", ()) if pattern is None and not answer.cut else ()
    return ", ".join(f"{call['function']['name']}()" for call in calls)
