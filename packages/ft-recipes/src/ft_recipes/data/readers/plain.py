"""A text file as one document."""

from collections.abc import Iterator
from typing import TextIO

from ft_recipes.data.records import Note, Record

_LONGEST_DOCUMENT = 1_000_000


def read_plain(file: TextIO, note: Note) -> Iterator[Record]:
    file.seek(0)
    line, text = 1, ""
    while text := text + file.read(_LONGEST_DOCUMENT - len(text)):
        end = len(text)
        if end == _LONGEST_DOCUMENT:
            note(f"it is read as several documents, of up to {_LONGEST_DOCUMENT:,} characters each.")
            breaks = (text.rfind(gap, end // 2) + len(gap) for gap in ("\n\n", "\n", " "))
            end = next((position for position in breaks if position > end // 2), end)
        # How many line ends close a file depends on the editor, not on the text.
        if document := text[:end].rstrip():
            yield Record(f"line {line}", {"text": document + "\n"}, whole_file=True)
        line += text.count("\n", 0, end)
        text = text[end:]
