"""Cutting a step's documents into micro-batches of even token counts, for each process."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ft_recipes.data.dataset import IGNORE, Example

Group = Sequence[Example]
"""Documents that stay together."""
Rows = Sequence[Sequence[Example]]

_ROWS_AT_ONCE = 256

# Run by a process that has no rows left, since every process must join every collective.
_FILLER = Example(np.zeros(3, np.int64), np.full(3, IGNORE))


class MicroBatch(NamedTuple):
    """Documents end to end. `targets[i]`, which stays on the CPU, is the token to predict from `ids[i]`."""

    ids: Tensor
    targets: Tensor
    lengths: list[int]
    examples: Sequence[Example]
    """One for each length; none if the batch only keeps this process in step with the others."""

    def through(self, model: nn.Module, loss_fn: Callable[..., Tensor]) -> Tensor:
        """`loss_fn(hidden_states, head_weight)` of `model` on this batch."""
        images = [example.images for example in self.examples]
        return model(self.ids, self.lengths, loss_fn, **({"images": images} if any(images) else {}))


def count_targets(examples: Sequence[Example]) -> int:
    return sum(int((example.labels[1:] != IGNORE).sum()) for example in examples)


def micro_batches(groups: Sequence[Group], most_tokens: int, rank: int, world_size: int) -> list[MicroBatch]:
    """This process's share. All processes get equally many, and a longer group gets one to itself."""
    sizes = [sum(len(example.ids) for example in group) for group in groups]
    return [
        _join([example for index in batch for example in groups[index]])
        if batch
        else _join([_FILLER] * len(groups[0]))._replace(examples=())
        for batch in deal_sizes(sizes, most_tokens, world_size)[rank]
    ]


def deal_sizes(sizes: Sequence[int], most_tokens: int, world_size: int) -> list[list[list[int]]]:
    """For each process and each of its micro-batches, the places in `sizes` that it takes."""
    shares = _deal(range(len(sizes)), sizes, world_size)
    count = max(_batches_needed(share, sizes, most_tokens) for share in shares)
    return [_deal(share, sizes, count) for share in shares]


def _deal(places: Sequence[int], sizes: Sequence[int], hands: int) -> list[list[int]]:
    """Longest first, each to the hand with the fewest tokens."""
    dealt: list[list[int]] = [[] for _ in range(hands)]
    loads = [(0, hand) for hand in range(hands)]
    for place in sorted(places, key=lambda place: -sizes[place]):
        load, hand = loads[0]
        dealt[hand].append(place)
        heapq.heapreplace(loads, (load + sizes[place], hand))
    return dealt


def _batches_needed(places: Sequence[int], sizes: Sequence[int], most_tokens: int) -> int:
    count = max(1, -(sum(min(sizes[place], most_tokens) for place in places) // -most_tokens))
    while any(
        len(batch) > 1 and sum(sizes[place] for place in batch) > most_tokens
        for batch in _deal(places, sizes, count)
    ):
        count += 1 + count // 16
    return min(count, max(1, len(places)))


def _join(examples: Sequence[Example]) -> MicroBatch:
    lengths = list(map(_needed_length, examples))
    ids = np.concatenate([example.ids[:length] for example, length in zip(examples, lengths, strict=True)])
    targets = np.concatenate([e.labels[1 : length + 1] for e, length in zip(examples, lengths, strict=True)])
    return MicroBatch(torch.from_numpy(ids), torch.from_numpy(targets), lengths, examples)


def _needed_length(example: Example) -> int:
    """No target can depend on what follows the last one, so that tail is not run, unless it may hold an image."""
    last_target = int(np.flatnonzero(example.labels != IGNORE).max(initial=0))
    return last_target if last_target and not example.images else len(example.ids) - 1


def in_portions(rows: Rows) -> Iterator[Rows]:
    """All rows, a few hundred at a time."""
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        yield [rows[index] for index in range(start, min(start + _ROWS_AT_ONCE, len(rows)))]
