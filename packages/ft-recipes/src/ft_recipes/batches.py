"""Cutting a step's documents into micro-batches of even token counts, for each process."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ft_recipes.data import Example

IGNORE = -100
# Run by a process that has no rows left, since every process must join every collective.
_FILLER = Example(np.zeros(3, np.int64), np.full(3, IGNORE))


class MicroBatch(NamedTuple):
    """Documents end to end. `targets[i]` is the token to predict from `ids[i]`."""

    ids: Tensor
    targets: Tensor
    lengths: list[int]


def count_targets(examples: Sequence[Example]) -> int:
    return sum(int((example.labels[1:] != IGNORE).sum()) for example in examples)


def micro_batches(
    examples: Sequence[Example], most_tokens: int, rank: int, world_size: int
) -> list[MicroBatch]:
    """This process's share. All processes get equally many, and a longer document gets one to itself."""
    shares = _deal(examples, world_size)
    count = max(_batches_needed(share, most_tokens) for share in shares)
    return [_join(batch or [_FILLER]) for batch in _deal(shares[rank], count)]


def _deal(examples: Sequence[Example], hands: int) -> list[list[Example]]:
    """Longest first, each to the hand with the fewest tokens."""
    dealt: list[list[Example]] = [[] for _ in range(hands)]
    loads = [(0, hand) for hand in range(hands)]
    for example in sorted(examples, key=lambda example: -len(example.ids)):
        load, hand = loads[0]
        dealt[hand].append(example)
        heapq.heapreplace(loads, (load + len(example.ids), hand))
    return dealt


def _batches_needed(examples: Sequence[Example], most_tokens: int) -> int:
    count = max(1, -(sum(min(len(example.ids), most_tokens) for example in examples) // -most_tokens))
    while any(
        len(batch) > 1 and sum(len(example.ids) for example in batch) > most_tokens
        for batch in _deal(examples, count)
    ):
        count += 1 + count // 16
    return min(count, max(1, len(examples)))


def _join(examples: Sequence[Example]) -> MicroBatch:
    # No target can depend on what follows the last one, so that tail is not run.
    lengths = [
        int(np.flatnonzero(example.labels != IGNORE).max(initial=0)) or len(example.ids) - 1
        for example in examples
    ]
    ids = np.concatenate([example.ids[:length] for example, length in zip(examples, lengths, strict=True)])
    targets = np.concatenate([e.labels[1 : length + 1] for e, length in zip(examples, lengths, strict=True)])
    return MicroBatch(torch.from_numpy(ids), torch.from_numpy(targets), lengths)
