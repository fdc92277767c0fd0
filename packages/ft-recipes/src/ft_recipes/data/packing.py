"""Best-fit-decreasing packing."""

from bisect import bisect_left, insort

import numpy as np
from numpy.typing import NDArray


def pack(lengths: NDArray[np.int32], capacity: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return an order of the examples, and how many of them in turn fill each pack.

    Packs are in the order of their first example, and keep the order of their examples. An example that is longer
    than `capacity` is a pack by itself.
    """
    longest_first = np.argsort(-lengths, kind="stable")
    rooms: list[int] = []
    packs_with_room: dict[int, list[int]] = {}
    chosen, count = [], 0
    for length in lengths[longest_first].tolist():
        position = bisect_left(rooms, length)
        if position == len(rooms):
            room, number = capacity, count
            count += 1
        else:
            room = rooms[position]
            number = packs_with_room[room].pop()
            if not packs_with_room[room]:
                del packs_with_room[room], rooms[position]
        chosen.append(number)
        left = room - length
        if left not in packs_with_room:
            insort(rooms, left)
        packs_with_room.setdefault(left, []).append(number)

    numbers = np.empty(len(lengths), dtype=np.int64)
    numbers[longest_first] = chosen
    first_example = np.unique(numbers, return_index=True)[1][numbers]
    return np.argsort(first_example, kind="stable"), np.unique(first_example, return_counts=True)[1]
