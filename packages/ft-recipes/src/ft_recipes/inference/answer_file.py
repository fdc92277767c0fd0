"""Each row's prompt, answer and scores: for `ft eval --json`, and as the file of `--output`."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ft_recipes.errors import InputError
from ft_recipes.inference.row_formats import FORMATS
from ft_recipes.metrics.metric import Answer, Row
from ft_recipes.metrics.scorecard import Scorecard
from ft_recipes.storage import atomic

_OF_A_ROW, _OF_AN_ANSWER = ("row", "prompt", "reference"), ("generated", "reasoning", "cut")
COLUMNS = (*_OF_A_ROW, *_OF_AN_ANSWER)


def described(rows: Sequence[Row], answers: Sequence[Answer], card: Scorecard | None) -> list[dict[str, Any]]:
    """Without a `card`, they have no scores."""
    entries = []
    for index, (row, answer) in enumerate(zip(rows, answers, strict=True)):
        scores = card.of_row(index) if card else {}
        entry = {
            "row": row.place,
            "prompt": _prompt_text(row),
            "reference": row.reference.shown,
            "generated": answer.shown,
            "reasoning": answer.message.get("reasoning_content"),
            "cut": answer.cut,
            "scores": scores,
        }
        entries.append(entry | ({"match": scores["exact_match"]} if "exact_match" in scores else {}))
    return entries


def check(path: Path) -> None:
    """Raises InputError for a file that could not be written, or whose content would be lost."""
    if path.suffix.lower() not in FORMATS:
        raise InputError(f"--output {path}: its name must end in .jsonl or .csv, which chooses the format.")
    if obstacle := atomic.obstacle(path.parent):
        raise InputError(f"--output {path}: {obstacle}. Choose another.")
    if path.exists() and not _may_be_replaced(path):
        raise InputError(
            f"--output {path} exists, and `ft eval` did not write it as it is now. Choose another name."
        )


def write(path: Path, entries: Sequence[dict[str, Any]], of_base: Sequence[dict[str, Any]] = ()) -> None:
    """Flat, as a table needs them, with the answers of the base model beside those of the result."""

    def answered(index: int) -> dict[str, Any]:
        cells: dict[str, Any] = {}
        for prefix, side in (("", entries), ("base_", of_base)):
            own = {key: side[index][key] for key in _OF_AN_ANSWER} | side[index]["scores"] if side else {}
            cells |= {prefix + key: value for key, value in own.items()}
        return cells

    form = FORMATS[path.suffix.lower()](_OF_A_ROW, list(answered(0)))
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic.writing(path) as partial, partial.open("wb") as file:
        file.write(form.header)
        for index, entry in enumerate(entries):
            file.write(form.start({key: entry[key] for key in _OF_A_ROW}) + form.end(answered(index)))
    atomic.write_text(_checksum_file(path), _checksum(path))


def _may_be_replaced(path: Path) -> bool:
    """People review answers in the file itself, so any change to it may be their work."""
    try:
        return path.is_file() and (
            not path.stat().st_size or _checksum_file(path).read_bytes() == _checksum(path).encode()
        )
    except OSError:
        return False


def _checksum_file(path: Path) -> Path:
    return path.with_name(f".{path.name}.ft-eval")


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _prompt_text(row: Row) -> str:
    """A lone question as it is, and a longer conversation with each turn's role."""
    if isinstance(row.prompt, str):
        return row.prompt
    turns = [turn for turn in row.prompt if turn["role"] != "system"]
    if len(turns) == 1:
        return str(turns[0]["content"])
    return "\n".join(f"{turn['role']}: {turn['content']}" for turn in row.prompt)
