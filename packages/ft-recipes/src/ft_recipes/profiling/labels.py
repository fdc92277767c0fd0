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
_COVERS_LINE, _CROSSES_LABEL, _CROSSES_LEADER, _NEARER_ANOTHER = 60, 150, 25, 25
_ROUNDS = 3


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


def place(
    points: Sequence[Point], texts: Sequence[str], area: Box, lines: Sequence[Segment]
) -> list[Box | None]:
    """A box for each text, or None where the area has no room left. Earlier texts choose first."""
    markers = [Box(x - _CLEARANCE, y - _CLEARANCE, x + _CLEARANCE, y + _CLEARANCE) for x, y in points]
    boxes: list[Box | None] = [None] * len(points)
    # Later rounds let the early labels move out of the way of the leaders drawn after them.
    for index in [*range(len(points))] * _ROUNDS:
        point, boxes[index] = points[index], None
        taken = [box for box in boxes if box]
        leaders = [(other, box.nearest(other)) for other, box in zip(points, boxes, strict=True) if box]
        lowest = math.inf
        for cost, box in _choices(point, text_width(texts[index]), area):
            if cost >= lowest or any(map(box.overlaps, itertools.chain(taken, markers))):
                continue
            leader = (point, box.nearest(point))
            cost += _COVERS_LINE * sum(map(box.meets, lines))
            cost += _CROSSES_LABEL * (
                sum(map(box.meets, leaders)) + sum(each.meets(leader) for each in taken)
            )
            cost += _CROSSES_LEADER * sum(_cross(leader, each) for each in leaders)
            cost += _NEARER_ANOTHER * sum(
                marker.meets(leader) or math.dist(other, box.nearest(other)) < 1.5 * _CLEARANCE
                for other, marker in zip(points, markers, strict=True)
                if math.dist(other, point) > _CLEARANCE
            )
            if cost < lowest:
                lowest, boxes[index] = cost, box
    return boxes


def _choices(point: Point, width: float, area: Box) -> Iterator[tuple[float, Box]]:
    """Boxes around the point, each with a cost that prefers the near and the level."""
    for distance, turn in itertools.product(_DISTANCES, range(_DIRECTIONS)):
        across, down = math.cos(math.tau * turn / _DIRECTIONS), math.sin(math.tau * turn / _DIRECTIONS)
        left = point[0] + distance * across - width * (1 - max(-1, min(1, 4 * across))) / 2
        top = point[1] + distance * down - HEIGHT * (1 - down) / 2
        box = Box(left, top, left + width, top + HEIGHT)
        if area.left <= left and box.right <= area.right and area.top <= top and box.bottom <= area.bottom:
            yield distance + 3 * abs(down) - across, box


def _side(segment: Segment, point: Point) -> bool:
    (x1, y1), (x2, y2) = segment
    return (x2 - x1) * (point[1] - y1) > (y2 - y1) * (point[0] - x1)


def _cross(one: Segment, other: Segment) -> bool:
    return _side(one, other[0]) != _side(one, other[1]) and _side(other, one[0]) != _side(other, one[1])
