"""Fits documents into `max_seq_len`."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ft_recipes.data.store import Kind, Store


class Fitted(NamedTuple):
    examples: NDArray[np.void]
    origins: NDArray[np.int64]
    """For each example, the index of its document."""
    truncated: NDArray[np.bool_]
    """For each document, whether it is kept without its end."""


def fit(store: Store, limit: int, *, packed: bool) -> Fitted:
    """Cut long documents, or split them if they are text, and leave out those that keep no target."""
    documents = store.documents
    too_long = documents["length"] > limit
    to_split = too_long & (documents["kind"] >= (Kind.TEXT if packed else Kind.WHOLE_FILE))
    # Pieces overlap by one token: a piece's first token is no target, so it is the last of the one before.
    stride = limit - 1
    counts = np.where(to_split, -((1 - documents["length"]) // stride), 1)
    origins = np.repeat(np.arange(len(documents)), counts)
    offsets = (np.arange(len(origins)) - np.repeat(np.cumsum(counts) - counts, counts)) * stride

    examples = documents[origins]
    examples["start"] += offsets
    examples["length"] = np.minimum(examples["length"] - offsets, limit)
    cut = examples[too_long[origins]]
    store.measure(cut)
    examples[too_long[origins]] = cut

    kept = examples["targets"] > 0
    truncated = np.zeros(len(documents), dtype=bool)
    truncated[origins[kept]] = (too_long & ~to_split)[origins[kept]]
    return Fitted(examples[kept], origins[kept], truncated)
