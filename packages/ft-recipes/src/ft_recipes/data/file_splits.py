"""Tells a folder's training, validation and test files apart by their names."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval", "evaluation"), "validation"),
    **dict.fromkeys(("heldout", "holdout"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# As in test_set.csv and test-00000-of-00002.parquet.
_FILLERS = {"set", "data", "split", "of", "part"}
_SHARD = re.compile(r"-\d+-of-\d+.*")


def split_named(word: str) -> str | None:
    return _SPLITS.get(word.lower().removesuffix("set"))


def by_split(files: Sequence[Path]) -> dict[str, list[Path]]:
    """A file whose name says nothing is for training."""
    names = {file: _names(path) for file, path in _relative(files).items()}
    # blood_test.txt is about a topic, unless there is a blood_train.txt or the like beside it.
    has_training = any(
        split_named(word) == "train" for each in names.values() for name in each for word in name
    )
    splits: dict[str, list[Path]] = {}
    for file, own in names.items():
        telling = [name for name in own if len(name) == 1] + (own if has_training else [])
        splits.setdefault(next(filter(None, map(_split_of, telling)), "train"), []).append(file)
    return splits


def unclear_files(files: Sequence[Path]) -> list[Path]:
    """Those that may be held out, or be about a topic: blood_test.txt beside train.txt, or beside blood.txt."""
    names = {
        file: _names(path.with_name(_SHARD.sub(".shard", path.name)))
        for file, path in _relative(files).items()
    }
    splits = {file: _split_of([word for name in own for word in name]) for file, own in names.items()}
    paired = {_topic(names[file]) for file in files if splits[file] == "train"}
    plain = {_topic(names[file]) for file in files if splits[file] is None}
    return [
        file
        for file, own in names.items()
        if splits[file] in ("validation", "test")
        and not any(len(name) == 1 and _split_of(name) for name in own)
        # Beside a file for training, test_v2 and dev_matched are splits.
        and not (paired and any(_split_of(name[:1]) for name in own))
        and _topic(own) not in paired
        and (paired or _topic(own) in plain)
    ]


def _topic(names: list[list[str]]) -> tuple[str, ...]:
    return tuple(word.lower() for name in names for word in name if not split_named(word))


def _relative(files: Sequence[Path]) -> dict[Path, Path]:
    root = os.path.commonpath([file.absolute().parent for file in files])
    return {file: file.absolute().relative_to(root) for file in files}


def _names(relative: Path) -> list[list[str]]:
    """The words of the file's name, and then of each folder that it is in."""
    parts = [Path(relative.name.removesuffix(".gz")).stem, *reversed(relative.parent.parts)]
    return [[word for word in _WORD.findall(part) if word.lower() not in _FILLERS] for part in parts]


def _split_of(words: list[str]) -> str | None:
    named = set(map(split_named, words))
    return next((split for split in ("train", "validation", "test") if split in named), None)
