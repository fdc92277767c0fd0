"""From a flat stream of documents to the rectangular batch that transformers takes, and back."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# A shared row's attention costs the square of its width, whatever the documents' lengths.
_CHEAP_WIDTH = 2048
_MOST_PADDED_PER_REAL_TOKEN = 1.5


class Rows(NamedTuple):
    """Padding is on the right, where a causal model needs no mask for it."""

    ids: Tensor
    # Only where documents share rows. Each starts from zero, which is how transformers finds them.
    positions: Tensor | None
    # Where each token of the stream lies in the flattened rows.
    places: Tensor

    def stream(self, values: Tensor) -> Tensor:
        """(rows, width, features) to (tokens, features)."""
        flat = values.reshape(self.ids.numel(), -1)
        return flat if len(self.ids) == 1 else flat.index_select(0, self.places)


def padded_rows(documents: Sequence[Tensor]) -> Rows:
    """A row for each document, in order."""
    return _rows(documents, [(row, 0) for row in range(len(documents))], with_positions=False)


def packed_rows(documents: Sequence[Tensor], most_tokens: int) -> Rows:
    """As few rows as hold the documents. Some models have masks of only `most_tokens` columns."""
    lengths = [len(document) for document in documents]
    width = min(most_tokens, max(2 * max(lengths), _CHEAP_WIDTH))
    if sum(lengths) <= width:
        starts = [(0, sum(lengths[:index])) for index in range(len(lengths))]
        return _rows(documents, starts, with_positions=len(documents) > 1)
    count = -(sum(lengths) // -width)
    while True:
        loads, starts = [0] * count, [(0, 0)] * len(lengths)
        for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
            row = loads.index(min(loads))
            starts[index] = row, loads[row]
            loads[row] += lengths[index]
        if max(loads) <= width:
            return _rows(documents, starts, with_positions=True)
        count += 1


def _rows(documents: Sequence[Tensor], starts: list[tuple[int, int]], with_positions: bool) -> Rows:
    spans = [(row, start, len(document)) for (row, start), document in zip(starts, documents, strict=True)]
    shape = max(row for row, _, _ in spans) + 1, max(start + length for _, start, length in spans)
    device = documents[0].device
    places = torch.cat([row * shape[1] + start + torch.arange(length) for row, start, length in spans]).to(
        device
    )
    blank = torch.zeros(shape[0] * shape[1], dtype=torch.long, device=device)
    ids = blank.index_copy(0, places, torch.cat(list(documents)).long()).view(shape)
    if not with_positions:
        return Rows(ids, None, places)
    positions = torch.cat([torch.arange(length) for _, _, length in spans]).to(device)
    return Rows(ids, blank.index_copy(0, places, positions).view(shape), places)


def similar_lengths(lengths: Sequence[int]) -> list[list[int]]:
    """The documents' indices, in groups that need little padding."""
    groups: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        joined = [lengths[member] for member in (*(groups[-1] if groups else ()), index)]
        if groups and joined[0] * len(joined) <= _MOST_PADDED_PER_REAL_TOKEN * sum(joined):
            groups[-1].append(index)
        else:
            groups.append([index])
    return groups
