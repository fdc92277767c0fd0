"""Parquet files, and rows of Arrow tables from anywhere."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ft_recipes.data.readers.decoding import open_bytes
from ft_recipes.data.records import BadFile, Record, printable

BATCH_ROWS = 256


def read_parquet(path: Path) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        with open_bytes(path) as file:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            yield from read_batches(table.iter_batches(BATCH_ROWS, use_threads=False))
    except (pyarrow.ArrowException, ValueError) as error:
        raise BadFile(f"it is not readable Parquet ({printable(str(error))}). Save it again.") from error


def read_batches(batches: Iterable[Any]) -> Iterator[Record]:
    rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="lossy"))
    for number, row in enumerate(rows, 1):
        yield Record(f"row {number}", {column: _without_padding(value) for column, value in row.items()})


def _without_padding(value: Any) -> Any:
    """Arrow gives each object the keys of all the others, as nulls. A tool call must not gain arguments."""
    if isinstance(value, dict):
        return {key: _without_padding(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_padding(item) for item in value]
    return value
