"""The text that a workbook's cell shows."""

import datetime
import re
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import Any

from ft_recipes.data.records import BadRow, quoted

_NUMBER_FORMAT = re.compile(
    r"(?P<sign>[$£€]?)(?P<groups>#,##)?(?P<whole>0+)(?:\.(?P<decimals>0+))?(?P<percent>%?)"
)
_ISO_DATE_FORMAT = re.compile(r"yyyy\\?-mm\\?-dd(\\? hh?:mm:ss)?(;@)?", re.IGNORECASE)
_AS_TEXT = "Format the column as text and type what the model should see."
# How xlsx stores a character that XML cannot hold. `_x005F_` is the underscore of a text that looks like one.
_ESCAPE = re.compile(r"_x([0-9A-Fa-f]{4})_")
# Beyond these a spreadsheet shows an exponent.
_SMALLEST_PLAIN, _LARGEST_PLAIN = 1e-9, 1e15


def cell_text(cell: Any) -> str | BadRow:
    """An unusable cell is an error only if its column is read."""
    value = cell.value
    if cell.data_type == "e":
        return BadRow(f"it holds the error {quoted(value)}. Mend the formula.")
    if isinstance(value, str):
        return _unescaped(value).replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, cell.number_format)
    if isinstance(value, datetime.date) and (iso := _ISO_DATE_FORMAT.fullmatch(cell.number_format)):
        return value.strftime("%Y-%m-%d %H:%M:%S" if iso[1] else "%Y-%m-%d")
    return BadRow(
        f"it is a date or time ({value}), whose text depends on the computer that shows it. {_AS_TEXT}"
    )


def _unescaped(stored: str) -> str:
    text, escapes = _ESCAPE.subn(lambda escape: chr(int(escape[1], 16)), stored)
    # An emoji is escaped as two halves.
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass") if escapes else text


def _number(value: float, number_format: str) -> str | BadRow:
    # A spreadsheet keeps 15 digits.
    shown = str(value) if isinstance(value, int) else f"{value:.15G}"
    if number_format.lower() in ("general", "@"):
        return f"{Decimal(shown):f}" if _SMALLEST_PLAIN <= abs(value) < _LARGEST_PLAIN else shown
    parts = _NUMBER_FORMAT.fullmatch(number_format.replace('"', "").replace("\\", ""))
    if not parts:
        return BadRow(f"it is the number {shown} in the format {quoted(number_format)}. {_AS_TEXT}")
    decimals = len(parts["decimals"] or "")
    number = Decimal(shown) * (100 if parts["percent"] else 1)
    number = number.quantize(Decimal(10) ** -decimals, context=Context(prec=400, rounding=ROUND_HALF_UP))
    width = len(parts["whole"]) + (decimals + 1 if decimals else 0)
    digits = f"{abs(number):0{width}{',' if parts['groups'] else ''}.{decimals}f}"
    return f"{'-' if number < 0 else ''}{parts['sign']}{digits}{parts['percent']}"
