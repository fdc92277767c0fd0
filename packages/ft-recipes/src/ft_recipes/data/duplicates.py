"""Rows and prompts that occur more than once. Rows are equal if their ids and labels are, before any cut."""

import numpy as np
from numpy.typing import NDArray

from ft_recipes.data.dataset import Dataset, parts_of
from ft_recipes.data.prompts import telling_field


def duplicates(dataset: Dataset) -> int:
    """The number of rows in the files that repeat an earlier one."""
    hashes = _hashes(dataset)
    return len(hashes) - len(np.unique(hashes))


def validation_overlap(train: Dataset, val: Dataset) -> int:
    """The number of validation rows whose prompt is trained on. A plain text is its own prompt."""
    field = telling_field([part.documents for part in parts_of(train)])
    return int(np.isin(_hashes(val, field), _hashes(train, field)).sum())


def _hashes(dataset: Dataset, field: str = "hash") -> NDArray[np.uint64]:
    return np.concatenate([part.documents[field] for part in parts_of(dataset)])
