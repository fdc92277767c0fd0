"""Finds rows of a CSV or TSV file that two stray quotation marks have joined into one cell."""

import re
from collections.abc import Iterable, Iterator

from ft_recipes.data.readers.tables import Row
from ft_recipes.data.records import BadFile, Note

_JOINED = "a quotation mark opens a cell here that takes in the lines after it, though they look like rows."
_IF_ROWS = (
    'If they are rows, put quotes around each cell that holds a quotation mark, and write "" for the mark.'
)


def checked_for_stray_quotes(
    rows: Iterable[tuple[Row, str]], delimiter: str, spaced: bool, note: Note
) -> Iterator[Row]:
    """Takes each row with its text as written. Raises BadFile.

    Such a file is valid CSV, so it is refused only if no other row shows that its writer quotes cells.
    """
    separator = re.escape(delimiter)
    # The punctuation of prose and numbers separates no cells. Nor, below, does the indentation of code.
    if delimiter != "\t" and not spaced:
        separator = rf"(?!(?<=\d),\d{{3}}\b){separator}(?! |$)"
    separators = re.compile(separator).findall
    suspects: list[tuple[str, bool]] = []
    quotes_cells = False
    for row, written in rows:
        lines = [line.lstrip() for line in written.split("\n") if line.strip()]
        first, *later = [len(separators(line)) + 1 for line in lines] if lines[1:] else [0]
        like_rows = later.count(len(row.cells))
        if first >= len(row.cells) > 1 and 2 * like_rows >= len(later) and not _doubles_quotes(row, written):
            suspects.append((row.place, like_rows == len(later)))
        elif not quotes_cells:
            quotes_cells = _has_quoted_cell(row, written)
        yield row
    for place, is_all_rows in suspects:
        if is_all_rows and not quotes_cells:
            raise BadFile(f"{_JOINED} {_IF_ROWS} If not, save the file as xlsx or JSON Lines.", place)
        note(f"{_JOINED} It is read as one cell. {_IF_ROWS}", place)


def _has_quoted_cell(row: Row, written: str) -> bool:
    return '"' in written and any(_as_quoted(cell) in written for cell in map(str, row.cells) if cell)


def _doubles_quotes(row: Row, written: str) -> bool:
    return any('"' in cell and _as_quoted(cell) in written for cell in map(str, row.cells))


def _as_quoted(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'
