"""Rows that occur more than once. Rows are equal if their ids and labels are, before any cut."""

import numpy as np
from numpy.typing import NDArray

from ft_recipes.data.dataset import Dataset, parts_of


def duplicates(dataset: Dataset) -> int:
    """The number of rows in the files that repeat an earlier one."""
    hashes = _hashes(dataset)
    return len(hashes) - len(np.unique(hashes))


def validation_overlap(train: Dataset, val: Dataset) -> int:
    """The number of validation rows that have a copy in the training rows."""
    return int(np.isin(_hashes(val), _hashes(train)).sum())


def _hashes(dataset: Dataset) -> NDArray[np.uint64]:
    return np.concatenate([part.documents["hash"] for part in parts_of(dataset)])
