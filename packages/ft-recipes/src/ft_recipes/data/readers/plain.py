"""A text file as one document, or as a prompt on each line."""

from collections.abc import Iterator
from typing import TextIO

from ft_recipes.data.records import MAX_ROW_CHARACTERS, BadFile, Note, Record, too_large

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


def read_lines(file: TextIO) -> Iterator[Record]:
    """A row for each line that is not blank."""
    file.seek(0)
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise BadFile(too_large(), f"line {number}")
        if text := line.strip(" \t\n\ufeff\x1a"):
            yield Record(f"line {number}", {"text": text})
