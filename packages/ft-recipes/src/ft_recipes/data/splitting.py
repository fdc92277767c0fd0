"""Which rows `val_fraction` holds out, so that none of their prompts is trained on."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ft_recipes.data.sampling import ranking
from ft_recipes.data.store import Kind, Store

# One prompt may hold out twice the rows that were asked for or, where none is so small, this share.
_LARGEST_SHARE = 0.25
# Each of a text's three parts then has a target.
_SHORTEST_TO_CUT = 4


def held_out_prompts(
    entries: Sequence[NDArray[np.void]], field: str, fraction: float, seed: int
) -> NDArray[np.uint64]:
    """`entries` has each dataset's rows, with their prompt in `field`. What one holds out, all of them do."""
    # A prompt is drawn by the lowest hash of its rows, so rows that share no prompt are split as by row.
    rows = np.concatenate(entries)
    rows = rows[np.argsort(rows["hash"])]
    known, firsts = np.unique(rows[field], return_index=True)
    lots = rows["hash"][firsts]
    counted = [np.unique(each[field], return_counts=True) for each in entries if len(each)]
    # A dataset's only prompt must stay in training.
    kept = [prompts[0] for prompts, _ in counted if len(prompts) == 1]
    held_out = [np.empty(0, dtype=np.uint64)]
    for prompts, sizes in counted:
        wanted = max(1, round(fraction * sizes.sum()))
        largest = max(2 * wanted, min(sizes.min(), _LARGEST_SHARE * sizes.sum()))
        order = ranking(lots[np.searchsorted(known, prompts)], seed, "validation")
        order = order[(sizes[order] <= largest) & ~np.isin(prompts[order], np.array(kept, dtype=np.uint64))]
        if len(order):
            closest = int(np.abs(np.cumsum(sizes[order]) - wanted).argmin())
            held_out.append(prompts[order[: closest + 1]])
    return np.concatenate(held_out)


def large_texts(store: Store, limit: int, fraction: float, splits: Kind) -> NDArray[np.uint64]:
    """The hashes of the texts that are too much of their dataset to be held out whole."""
    documents = store.documents
    lengths, kinds = documents["length"], documents["kind"]
    is_long = (kinds == Kind.WHOLE_FILE) | ((kinds >= splits) & (lengths > limit))
    is_large = lengths > min(2 * fraction, 0.5) * lengths.sum(dtype=np.int64)
    hashes: NDArray[np.uint64] = documents["hash"][is_long & is_large & (lengths >= _SHORTEST_TO_CUT)]
    return hashes


def with_passages(
    store: Store, large: NDArray[np.uint64], fraction: float, seed: int
) -> tuple[NDArray[np.void], NDArray[np.uint64]]:
    """The documents, with each large text cut around a passage to hold out; and those passages' hashes."""
    is_large = np.isin(store.documents["hash"], large)
    counts = np.where(is_large, 3, 1)
    documents = np.repeat(store.documents, counts)
    firsts = (np.cumsum(counts) - counts)[is_large]
    for first in firsts.tolist():
        parts = documents[first : first + 3]
        targets = int(parts["length"][0]) - 1
        size = min(max(1, round(fraction * targets)), targets - 2)
        # Not simply the end, which in a book is often an index or a licence.
        start = 1 + (int(parts["hash"][0]) + seed * 0x9E3779B97F4A7C15) % (targets - size - 1)
        edges = np.array([0, start, start + size, targets])
        parts["start"] += edges[:-1]
        # A part's first token is no target, so it is the last of the part before.
        parts["length"] = np.diff(edges) + 1
        store.measure(parts)
        parts["opening"] = parts["context"] = parts["hash"]
    return documents, documents["hash"][firsts + 1]
