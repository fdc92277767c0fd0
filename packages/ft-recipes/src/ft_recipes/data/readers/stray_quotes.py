"""Finds rows of a CSV or TSV file that two stray quotation marks have joined into one cell."""

import re
from collections.abc import Iterable, Iterator

from ft_recipes.data.readers.tables import Row
from ft_recipes.data.records import Doubt, Note

_JOINED = (
    "a quotation mark opens a cell here that takes in the lines after it, though they look like rows. "
    'If they are rows, put quotes around each cell that holds a quotation mark, and write "" for the mark.'
)
# As in max(a,b) and [1,2].
_BRACKETS = re.compile(r"\([^()]*\)|\[[^\[\]]*\]|\{[^{}]*\}")


def checked_for_stray_quotes(
    rows: Iterable[tuple[Row, str]], delimiter: str, spaced: bool, note: Note
) -> Iterator[Row]:
    """Takes each row with its text as written.

    Such a file is valid CSV. If it doubles a quotation mark anywhere, its writer would have doubled these too.
    """
    separator = re.escape(delimiter)
    # The punctuation of prose and numbers separates no cells. Nor, below, does the indentation of code.
    if delimiter != "\t" and not spaced:
        separator = rf"(?!(?<=\d),\d{{3}}\b){separator}(?! |$)"
    separators = re.compile(separator).findall
    suspects: list[str] = []
    doubles_quotes = False
    for row, written in rows:
        lines = [line.lstrip() for line in written.split("\n") if line.strip()]
        first, *later = (
            [len(separators(_BRACKETS.sub("()", line))) + 1 for line in lines] if lines[1:] else [0]
        )
        looks_like_rows = first >= len(row.cells) > 1 and 2 * later.count(len(row.cells)) >= len(later)
        if '""' in written and _doubles_quotes(row, written):
            doubles_quotes = True
        elif looks_like_rows and written.strip() != delimiter.join(_as_quoted(str(c)) for c in row.cells):
            suspects.append(row.place)
        yield row
    for place in suspects:
        note(_JOINED if doubles_quotes else Doubt(_JOINED), place)


def checked_as_one_column(rows: Iterable[tuple[Row, str]], delimiter: str, note: Note) -> Iterator[Row]:
    """Here any line looks like a row, so a cell of several is trusted if the file shows that it is written as CSV."""
    suspects: list[str] = []
    count, is_csv = 0, False
    for count, (row, written) in enumerate(rows):
        if "\n" in written.strip():
            suspects.append(row.place)
            is_csv = is_csv or _doubles_quotes(row, written)
        elif written.startswith('"'):
            # A line of speech is in quotes too. A header is not, and speech seldom doubles them.
            is_csv = is_csv or count == 0 or delimiter in written or _doubles_quotes(row, written)
        yield row
    is_usual = len(suspects) > 1 and 2 * len(suspects) >= count
    for place in [] if is_csv or is_usual else suspects:
        note(Doubt(_JOINED), place)


def _doubles_quotes(row: Row, written: str) -> bool:
    return any('"' in cell and _as_quoted(cell) in written for cell in map(str, row.cells))


def _as_quoted(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'
