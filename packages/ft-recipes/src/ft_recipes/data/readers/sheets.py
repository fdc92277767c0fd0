"""The cells of a workbook, with what hides or merges them.

openpyxl's streaming reader keeps both to itself, and its other reader holds every cell in memory. So this
module, and no other, uses the parser that lies under them.
"""

import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.cell.text import Text
from openpyxl.reader.excel import ExcelReader
from openpyxl.worksheet._reader import WorkSheetParser
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS
from openpyxl.xml.functions import iterparse

from ft_recipes.data.readers.cell_text import cell_text
from ft_recipes.data.records import MAX_ROW_CHARACTERS, BadFile, BadRow, printable, too_large

_LAST_COLUMN = 16_384
_BLOCK = 1 << 20
# XML spells a character in ten bytes at most.
_MOST_ROW_BYTES = 12 * MAX_ROW_CHARACTERS
_ROW_OR_STRING = re.compile(rb"<(\w+:)?(row|si)[\s>]")
_UNCALCULATED = "its formula was never calculated. Open the workbook in a spreadsheet and save it."


class SheetRow(NamedTuple):
    number: int
    cells: dict[int, str | BadRow]
    """Those that are not empty, by their column's number."""
    is_hidden: bool
    hidden_columns: frozenset[int]


class _Archive(zipfile.ZipFile):
    """A small file can unpack to a huge cell, which the parser would hold whole. So large parts are scanned."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self._unchecked = {part.filename for part in self.infolist() if part.file_size > _MOST_ROW_BYTES}

    def open(self, name: Any, *args: Any, **kwargs: Any) -> IO[bytes]:
        if name in self._unchecked:
            with super().open(name) as part:
                stretch = 0
                while block := part.read(_BLOCK):
                    stretch = 0 if _ROW_OR_STRING.search(block) else stretch + len(block)
                    if stretch > _MOST_ROW_BYTES:
                        raise BadFile(too_large(), printable(name))
            self._unchecked.remove(name)
        return super().open(name, *args, **kwargs)


class _Reader(ExcelReader):  # type: ignore[misc]
    def read_strings(self) -> None:
        """openpyxl's own deletes every `x005F_`, after which an escape cannot be told from text."""
        if part := self.package.find(SHARED_STRINGS):
            with self.archive.open(part.PartName[1:]) as source:
                for _, node in iterparse(source):
                    if node.tag == f"{{{SHEET_MAIN_NS}}}si":
                        self.shared_strings.append(Text.from_tree(node).content)
                        node.clear()


def open_workbook(file: IO[bytes]) -> Any:
    reader = _Reader(file, read_only=True, keep_links=False)
    reader.archive = _Archive(file)
    # Its warnings are about styles and extensions that would be lost on saving.
    with warnings.catch_warnings(action="ignore"):
        reader.read()
    return reader.wb


def sheet_rows(sheet: Any, *, only_top: bool = False) -> Iterator[SheetRow]:
    """The rows that hold anything. `only_top` saves the pass that finds formulas and merged cells."""
    formulas, merged_down_to = (set(), {}) if only_top else _formulas_and_merges(sheet)
    merged: dict[int, tuple[int, str | BadRow]] = {}
    hidden_columns = None
    with sheet._get_source() as source:
        parser = _parser(sheet, source, data_only=True)
        for number, stored in parser.parse():
            if hidden_columns is None:
                hidden_columns = _hidden_columns(parser)
            cells: dict[int, str | BadRow] = {}
            for cell in (ReadOnlyCell(sheet, **fields) for fields in stored):
                if cell.value is not None:
                    cells[cell.column] = cell_text(cell)
                # Such a formula has no value, and would look empty.
                elif (number, cell.column) in formulas and cell.data_type != "str":
                    cells[cell.column] = BadRow(_UNCALCULATED)
            if not cells:
                continue
            # A cell that is merged over several rows is stored in the first, and shown beside each.
            merged = {column: cell for column, cell in merged.items() if cell[0] >= number}
            for column, text in cells.items():
                if last := merged_down_to.get((number, column)):
                    merged[column] = last, text
            cells |= {column: text for column, (_, text) in merged.items()}
            is_hidden = _is_hidden(parser.row_dimensions.pop(str(number), {}), "ht")
            yield SheetRow(number, cells, is_hidden, hidden_columns)


def _parser(sheet: Any, source: IO[bytes], *, data_only: bool) -> Any:
    book = sheet.parent
    return WorkSheetParser(
        source, sheet._shared_strings, data_only, book.epoch, book._date_formats, book._timedelta_formats
    )


def _formulas_and_merges(sheet: Any) -> tuple[set[tuple[int, int]], dict[tuple[int, int], int]]:
    with sheet._get_source() as source, warnings.catch_warnings(action="ignore"):
        parser = _parser(sheet, source, data_only=False)
        formulas = {
            (number, cell["column"])
            for number, cells in parser.parse()
            for cell in cells
            if cell["data_type"] == "f"
        }
    merges = parser.merged_cells.mergeCell if parser.merged_cells else ()
    return formulas, {(merge.min_row, merge.min_col): merge.max_row for merge in merges}


def _hidden_columns(parser: Any) -> frozenset[int]:
    return frozenset(
        column
        for group in parser.column_dimensions.values()
        if _is_hidden(group, "width")
        for column in range(int(group["min"]), min(int(group["max"]), _LAST_COLUMN) + 1)
    )


def _is_hidden(attributes: dict[str, str], size: str) -> bool:
    return attributes.get("hidden") in ("1", "true") or float(attributes.get(size, 1)) == 0
