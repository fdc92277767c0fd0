"""Placing the labels of a scatter plot so that none covers another, a point or, if possible, a line."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

Point = tuple[float, float]
Segment = tuple[Point, Point]

HEIGHT = 15
# The room that a point's marker takes on each side.
_CLEARANCE = 8
_DISTANCES = (10, 18, 30, 44, 60, 80, 105, 135, 170, 210, 260, 320, 400, 500)
_DIRECTIONS = 24
# In units of distance from the point.
_COVERS_LINE, _CROSSES_LABEL, _CROSSES_LEADER, _MISLEADS = 40, 150, 30, 70
_ROUNDS, _NEIGHBOURS = 2, 6


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    def overlaps(self, other: "Box") -> bool:
        sideways = self.left < other.right and other.left < self.right
        return sideways and self.top < other.bottom and other.top < self.bottom

    def nearest(self, point: Point) -> Point:
        return min(max(point[0], self.left), self.right), min(max(point[1], self.top), self.bottom)

    def meets(self, segment: Segment) -> bool:
        (x1, y1), (x2, y2) = segment
        if not self.overlaps(Box(min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2))):
            return False
        corners = itertools.product((self.left, self.right), (self.top, self.bottom))
        return len({_side(segment, corner) for corner in corners}) > 1


def text_width(text: str) -> float:
    """A little over the width of 12-unit Arial, which the page cannot measure without a script."""
    widths = dict.fromkeys(" fijlrt.,:;!()[]/-", 4.0) | dict.fromkeys("mwMW%@", 11.0)
    return 4 + sum(widths.get(c, 12.5 if ord(c) > 0x2E7F else 8.8 if c.isupper() else 6.9) for c in text)


class _Spot(NamedTuple):
    cost: float
    box: Box
    leader: Segment


def place(
    points: Sequence[Point], texts: Sequence[str], area: Box, lines: Sequence[Segment]
) -> list[Box | None]:
    """A box for each text, or None where the area has no room left. Earlier texts choose first."""
    spots = [_spots(point, text, points, area, lines) for point, text in zip(points, texts, strict=True)]
    placed: dict[int, _Spot] = {}
    _fill(placed, range(len(points)), spots)
    # An early label may have taken a neighbour's only good spot, so each gets a turn to choose before those.
    for index in [*range(len(points))] * _ROUNDS:
        near = sorted(placed, key=lambda other: math.dist(points[index], points[other]))[:_NEIGHBOURS]
        group = list(dict.fromkeys([index, *near]))
        trial = {other: spot for other, spot in placed.items() if other not in group}
        before = _total([placed[other] for other in group if other in placed], list(trial.values()))
        after = _fill(trial, group, spots)
        if (-len(trial), after) < (-len(placed), before):
            placed = trial
    return [placed[index].box if index in placed else None for index in range(len(points))]


def _fill(placed: dict[int, _Spot], order: Sequence[int], spots: Sequence[Sequence[_Spot]]) -> float:
    """Give each label in turn its best spot, and return what they cost."""
    total = 0.0
    for index in order:
        others, lowest = list(placed.values()), math.inf
        for spot in spots[index]:
            if spot.cost >= lowest:
                break
            if (cost := _cost(spot, others)) < lowest:
                lowest, placed[index] = cost, spot
        total += lowest
    return total


def _total(group: list[_Spot], others: list[_Spot]) -> float:
    return sum(_cost(spot, others + group[:count]) for count, spot in enumerate(group))


def _cost(spot: _Spot, others: Sequence[_Spot]) -> float:
    if any(spot.box.overlaps(other.box) for other in others):
        return math.inf
    return spot.cost + sum(
        _CROSSES_LABEL * (spot.box.meets(other.leader) + other.box.meets(spot.leader))
        + _CROSSES_LEADER * _cross(spot.leader, other.leader)
        for other in others
    )


def _spots(
    point: Point, text: str, points: Sequence[Point], area: Box, lines: Sequence[Segment]
) -> list[_Spot]:
    """The places for one label that cover no point, the best first."""
    markers = [Box(x - _CLEARANCE, y - _CLEARANCE, x + _CLEARANCE, y + _CLEARANCE) for x, y in points]
    # Points that touch this one look like one with it.
    apart = [
        pair for pair in zip(points, markers, strict=True) if math.dist(pair[0], point) > _CLEARANCE * 0.75
    ]
    spots = []
    for cost, box in _choices(point, text_width(text), area):
        if any(map(box.overlaps, markers)):
            continue
        leader = (point, box.nearest(point))
        reach = min(math.dist(*leader), 2.5 * _CLEARANCE)
        misleads = sum(
            math.dist(other, box.nearest(other)) < reach or (marker.meets(leader) and _ahead(leader, other))
            for other, marker in apart
        )
        spots.append(
            _Spot(cost + _COVERS_LINE * sum(map(box.meets, lines)) + _MISLEADS * misleads, box, leader)
        )
    return sorted(spots)


def _choices(point: Point, width: float, area: Box) -> Iterator[tuple[float, Box]]:
    """Boxes around the point, each with a cost that prefers the near and the level."""
    for distance, turn in itertools.product(_DISTANCES, range(_DIRECTIONS)):
        across, down = math.cos(math.tau * turn / _DIRECTIONS), math.sin(math.tau * turn / _DIRECTIONS)
        left = point[0] + distance * across - width * (1 - max(-1, min(1, 4 * across))) / 2
        top = point[1] + distance * down - HEIGHT * (1 - down) / 2
        box = Box(left, top, left + width, top + HEIGHT)
        if area.left <= left and box.right <= area.right and area.top <= top and box.bottom <= area.bottom:
            yield distance + 3 * abs(down) - across, box


def _ahead(segment: Segment, point: Point) -> bool:
    return math.dist(point, segment[1]) < math.dist(*segment)


def _side(segment: Segment, point: Point) -> bool:
    (x1, y1), (x2, y2) = segment
    return (x2 - x1) * (point[1] - y1) > (y2 - y1) * (point[0] - x1)


def _cross(one: Segment, other: Segment) -> bool:
    return _side(one, other[0]) != _side(one, other[1]) and _side(other, one[0]) != _side(other, one[1])
