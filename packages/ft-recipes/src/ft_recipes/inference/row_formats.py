"""A row of the output as JSON Lines or CSV. Its own columns come first, so its start tells which row it is."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, Protocol

Cells = Mapping[str, Any]

_NUMBER = re.compile(r"[+-]?(\d+([.,]\d+)*\.?|\.\d+)([eE][+-]?\d+)?%?", re.ASCII)


class Format(Protocol):
    header: bytes

    def start(self, own: Cells) -> bytes:
        """What a record has before its answer."""

    def end(self, answer: Cells) -> bytes: ...

    def has_place_for(self, column: str) -> bool:
        """Whether an answer may have this column."""

    def records(self, file: BinaryIO) -> Iterator[tuple[bytes, bool]]:
        """Each record as it is written, and whether it is whole. Only the last may not be."""


class JsonLines:
    """`own` are the input's columns, and `added` those that the answers are known to have."""

    header = b""

    def __init__(self, own: Sequence[str], added: Sequence[str]) -> None:
        self._names = _renamed(own, added)

    def start(self, own: Cells) -> bytes:
        cells = {self._names.get(column, column): value for column, value in own.items()}
        return _encoded(_json(cells)[:-1] + ", " * bool(cells))

    def end(self, answer: Cells) -> bytes:
        return _encoded(_json(answer)[1:] + "\n")

    def has_place_for(self, column: str) -> bool:
        return column not in self._names.values()

    def records(self, file: BinaryIO) -> Iterator[tuple[bytes, bool]]:
        return ((line, line.endswith(b"\n")) for line in file)


class Csv:
    """Among `added`, a name such as `probabilities.yes` stands for one key of an object."""

    def __init__(self, own: Sequence[str], added: Sequence[str]) -> None:
        self._own, self._added = own, added
        self.header = _csv_line([*_renamed(own, added).values(), *added])

    def start(self, own: Cells) -> bytes:
        return _csv_line([*map(own.get, self._own), None]).removesuffix(b"\r\n")

    def end(self, answer: Cells) -> bytes:
        paths = (name.partition(".") for name in self._added)
        return _csv_line(answer.get(name, {}).get(key) if key else answer.get(name) for name, _, key in paths)

    def has_place_for(self, column: str) -> bool:
        return column in self._added

    def records(self, file: BinaryIO) -> Iterator[tuple[bytes, bool]]:
        # The csv module cannot say where in the bytes a record ends: at a line end outside quotation marks.
        lines, quotes = [], 0
        for line in file:
            lines.append(line)
            quotes += line.count(b'"')
            if line.endswith(b"\n") and quotes % 2 == 0:
                yield b"".join(lines), True
                lines.clear()
        if lines:
            yield b"".join(lines), False


FORMATS: dict[str, type[JsonLines | Csv]] = {".jsonl": JsonLines, ".ndjson": JsonLines, ".csv": Csv}


def _renamed(own: Sequence[str], added: Collection[str]) -> dict[str, str]:
    """Each of the input's columns keeps its name, unless an added one has it."""
    reserved = {*added, *(name.partition(".")[0] for name in added)}
    names, taken = {}, {*own, *reserved}
    for column in own:
        names[column] = column
        while column in reserved and names[column] in taken:
            names[column] = f"input_{names[column]}"
        taken.add(names[column])
    return names


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _encoded(text: str) -> bytes:
    """Half of a character, which JSON input can hold, is spelt as JSON spells it."""
    return text.encode(errors="backslashreplace")


def _csv_line(values: Iterable[Any]) -> bytes:
    line = io.StringIO()
    csv.writer(line).writerow(map(_cell, values))
    return _encoded(line.getvalue())


def _cell(value: Any) -> str:
    """A spreadsheet would run a text that starts like a formula, unless an apostrophe comes first."""
    text = "" if value is None else _json(value) if isinstance(value, dict | list | bool) else str(value)
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(text.strip())
    return f"'{text}" if is_formula else text
