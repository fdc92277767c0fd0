"""Excel workbooks. A cell is read as the text that it shows."""

import datetime
import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing
from decimal import ROUND_HALF_UP, Context, Decimal
from itertools import islice
from pathlib import Path
from typing import Any

from ft_recipes.data.config import DatasetConfig
from ft_recipes.data.readers.decoding import open_bytes
from ft_recipes.data.readers.tables import HEADER_SEARCH_ROWS, Row, find_header, is_blank, read_table
from ft_recipes.data.records import BadFile, BadRow, Note, Record, listed, printable, quoted

_NUMBER_FORMAT = re.compile(
    r"(?P<sign>[$£€]?)(?P<groups>#,##)?(?P<whole>0+)(?:\.(?P<decimals>0+))?(?P<percent>%?)"
)
_ISO_DATE_FORMAT = re.compile(r"yyyy\\?-mm\\?-dd(\\? hh?:mm:ss)?(;@)?", re.IGNORECASE)
_AS_TEXT = "Format the column as text and type what the model should see."


def read_workbook(path: Path, config: DatasetConfig, note: Note) -> Iterator[Record]:
    with ExitStack() as stack:
        # A formula that was never calculated has no value, and looks empty unless the formulas are read too.
        values, formulas = (_open(path, stack, data_only=data_only) for data_only in (True, False))

        def rows(name: str) -> Iterator[Row]:
            return _rows(values[name], formulas[name])

        sheets = [sheet for sheet in values.worksheets if config.sheet or sheet.sheet_state == "visible"]
        tops = {sheet.title: list(islice(rows(sheet.title), HEADER_SEARCH_ROWS)) for sheet in sheets}
        name = _choose_sheet(tops, config, note)
        if name is not None:
            header = find_header(tops[name], config)
            yield from read_table(rows(name), header, config, note, separated=False)


def _open(path: Path, stack: ExitStack, *, data_only: bool) -> Any:
    import openpyxl

    file = stack.enter_context(open_bytes(path))
    try:
        # Its warnings are about styles and extensions that would be lost on saving.
        with warnings.catch_warnings(action="ignore"):
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=data_only, keep_links=False)
    except Exception as error:
        raise _unreadable(error) from error
    return stack.enter_context(closing(workbook))


def _unreadable(error: Exception) -> BadFile:
    return BadFile(
        f"it is not a readable xlsx workbook ({printable(str(error))}). Save it again as xlsx or CSV."
    )


def _choose_sheet(tops: dict[str, list[Row]], config: DatasetConfig, note: Note) -> str | None:
    if config.sheet is not None:
        if config.sheet not in tops:
            raise BadFile(f"it has no sheet {quoted(config.sheet)}. Set sheet to one of {listed(tops)}.")
        return config.sheet
    filled = [name for name, top in tops.items() if top]
    fitting = [name for name in filled if find_header(tops[name], config).usable_columns] or filled
    if len(fitting) > 1:
        raise BadFile(f"it has the sheets {listed(fitting)}. Choose with sheet: {quoted(fitting[0])}.")
    if len(filled) > 1:
        note(f"only the sheet {quoted(fitting[0])} is read, since no other has known columns.")
    return fitting[0] if fitting else None


def _rows(values: Any, formulas: Any) -> Iterator[Row]:
    # Some writers state a size that is too small, and the rest would be left out.
    values.reset_dimensions()
    formulas.reset_dimensions()
    width = 0
    try:
        for number, pair in enumerate(zip(values.iter_rows(), formulas.iter_rows(), strict=True), 1):
            cells = [_text(cell, source) for cell, source in zip(*pair, strict=True)]
            width = max(width, len(cells))
            row = Row(f"row {number}", cells + [""] * (width - len(cells)))
            if not is_blank(row):
                yield row
    # The sheet is parsed as it is read, by whichever XML library is installed.
    except Exception as error:
        raise _unreadable(error) from error


def _text(cell: Any, source: Any) -> str | BadRow:
    """An unusable cell is an error only if its column is read."""
    value = cell.value
    if value is None:
        if source.data_type == "f" and cell.data_type != "str":
            return BadRow("its formula was never calculated. Open the workbook in a spreadsheet and save it.")
        return ""
    if cell.data_type == "e":
        return BadRow(f"it holds the error {quoted(value)}. Mend the formula.")
    if isinstance(value, str):
        return value.replace("_x000D_", "\r").replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, cell.number_format)
    if isinstance(value, datetime.date) and (iso := _ISO_DATE_FORMAT.fullmatch(cell.number_format)):
        return value.strftime("%Y-%m-%d %H:%M:%S" if iso[1] else "%Y-%m-%d")
    return BadRow(
        f"it is a date or time ({value}), whose text depends on the computer that shows it. {_AS_TEXT}"
    )


def _number(value: float, number_format: str) -> str | BadRow:
    # A spreadsheet keeps 15 digits.
    shown = str(value) if isinstance(value, int) else f"{value:.15g}"
    if number_format in ("General", "@"):
        return shown
    parts = _NUMBER_FORMAT.fullmatch(number_format.replace('"', "").replace("\\", ""))
    if not parts:
        return BadRow(f"it is the number {shown} in the format {quoted(number_format)}. {_AS_TEXT}")
    decimals = len(parts["decimals"] or "")
    number = Decimal(shown) * (100 if parts["percent"] else 1)
    number = number.quantize(Decimal(10) ** -decimals, context=Context(prec=400, rounding=ROUND_HALF_UP))
    width = len(parts["whole"]) + (decimals + 1 if decimals else 0)
    digits = f"{abs(number):0{width}{',' if parts['groups'] else ''}.{decimals}f}"
    return f"{'-' if number < 0 else ''}{parts['sign']}{digits}{parts['percent']}"
