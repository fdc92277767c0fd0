"""Opens a file as bytes or as text, through gzip and in whichever encoding it was saved."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TextIO, cast

from ft_recipes.data.records import BadFile, Note, quoted

_BLOCK = 1 << 20
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_ACCENTED = "À-ÖØ-öø-ÿŠŒŽšœžŸ"
# What other code pages look like when read as Windows-1252: whole words of accented letters (Cyrillic, Greek,
# CJK), or signs inside words (Central European, Mac).
_NOT_WESTERN = re.compile(
    rf"[{_ACCENTED}]{{4}}|[{_ACCENTED}¡-¿]{{5}}|[\x00\ufffd]"
    r"|[a-zß-ÿ][¡£¥¦§¨©ª¬¯±³¶¸¹¼½¾¿ƒˆ‰‹˜›‚„†‡ŠŒŽŸÀ-Þ][a-zß-ÿ]"
)
_WORD_WITH_ACCENT = re.compile(r"\w{0,20}[^\x00-\x7f]\w{0,20}")
# UTF-8's accented letters, quotation marks and emoji, which Windows-1252 would read as "Ã©" and the like.
_UTF8_LETTER = re.compile(rb"[\xc2\xc3][\x80-\xbf]|\xe2\x80[\x80-\xbf]|\xf0\x9f[\x80-\xbf]{2}")


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if zipped else path.open("rb")


def open_text(path: Path, encoding: str) -> TextIO:
    """Every kind of line end is read as a line feed, inside cells too."""
    return io.TextIOWrapper(open_bytes(path), encoding=encoding)


def find_encoding(path: Path, declared: str | None, note: Note) -> str:
    """An encoding in which the whole file can be read. Raises BadFile."""
    with open_bytes(path) as file:
        start = file.read(4096)
    marked = next((name for mark, name in _BYTE_ORDER_MARKS if start.startswith(mark)), None)
    if marked and declared and not marked.startswith(declared[:6]):
        note(
            f"the file is marked as {marked.removesuffix('-sig')}, so it is read as that, not as {declared}."
        )
    if declared and not marked and not declared.startswith("utf") and _is_utf8_beyond_ascii(path):
        note(f"it looks like UTF-8, and is garbled if read as {declared}. If it is UTF-8, remove encoding.")
    encoding = marked or declared or _unmarked_utf16(start)
    line = _first_bad_line(path, encoding or "utf-8")
    if line is None:
        return encoding or "utf-8"
    if encoding:
        raise BadFile(f"it is not valid {encoding}. Save the file as UTF-8, or set encoding.", f"line {line}")
    return _windows_code_page(path, line, note)


def _blocks(path: Path) -> Iterator[bytes]:
    with open_bytes(path) as file:
        while block := file.read(_BLOCK):
            yield block


def _is_utf8_beyond_ascii(path: Path) -> bool:
    return _first_bad_line(path, "utf-8") is None and not all(block.isascii() for block in _blocks(path))


def _unmarked_utf16(start: bytes) -> str | None:
    if b"\0" not in start:
        return None
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) < len(start) / 20 or min(even, odd) > max(even, odd) / 10:
        line = start.count(b"\n", 0, start.index(0)) + 1
        raise BadFile(
            "it holds a NUL byte, which text does not. Remove it, or if this is no text file, save the "
            "data as JSON Lines, CSV, Parquet or xlsx.",
            f"line {line}",
        )
    return "utf-16-le" if odd > even else "utf-16-be"


def _first_bad_line(path: Path, encoding: str) -> int | None:
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    try:
        for block in _blocks(path):
            line += decoder.decode(block).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object[: error.start].decode(encoding, "replace").count("\n")
    except UnicodeError:
        return line
    return None


def _windows_code_page(path: Path, line: int, note: Note) -> str:
    sample = None
    for block in _blocks(path):
        text = block.decode("cp1252", "replace")
        if _NOT_WESTERN.search(text) or _UTF8_LETTER.search(block):
            raise BadFile(_why_undecodable(block), f"line {line}")
        sample = sample or _WORD_WITH_ACCENT.search(text)
    note(
        f"it is not UTF-8, and was read as Windows-1252, which gives {quoted(sample[0] if sample else '')}. "
        "If that is wrong, set encoding."
    )
    return "cp1252"


def _why_undecodable(block: bytes) -> str:
    text = block.decode("utf-8", "replace")
    invalid = text.count("\ufffd")
    if len(text) - len(text.encode("ascii", "ignore")) - invalid >= invalid:
        return (
            "it is not valid UTF-8, though other lines are: the file is damaged or mixes encodings. Mend it."
        )
    return (
        "it is not UTF-8, and its encoding cannot be told. Save the file as UTF-8, or set encoding, "
        "such as cp1252 (Western), cp1250 (Central European), cp1251 (Cyrillic), shift_jis or gbk."
    )
