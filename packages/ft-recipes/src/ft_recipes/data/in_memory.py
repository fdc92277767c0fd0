"""Rows that a program hands over, tokenised as those of a file are."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from ft_recipes.data.dataset import IGNORE, Example
from ft_recipes.data.encoding import Encoding
from ft_recipes.data.image_files import ImageReader
from ft_recipes.data.records import Note, Record
from ft_recipes.data.row_flags import RowFlags
from ft_recipes.data.store import EMBEDDED, Kind, Tokenised
from ft_recipes.data.tokenise import RowTokeniser
from ft_recipes.errors import InputError
from ft_recipes.paths import user_path
from ft_recipes.settings.dataset import DatasetConfig

logger = logging.getLogger(__name__)


class _Call:
    """One call's rows, as the source that is read and the writer that takes their tokens."""

    name = "The rows"

    def __init__(self, rows: Sequence[Mapping[str, Any]], folder: Path) -> None:
        self._rows, self.folder = rows, folder
        self.documents: list[Tokenised] = []
        self.document_count = 0
        self.report: dict[str, Any] = {}

    def fingerprint(self) -> str:
        return repr(self._rows)

    def records(self, note: Note) -> Iterator[Record]:
        return (Record(f"index {index}", dict(row)) for index, row in enumerate(self._rows))

    def add(self, batch: list[Tokenised]) -> None:
        self.documents += batch
        self.document_count = len(self.documents)

    def finish(self, report: dict[str, Any]) -> None:
        self.report = report


class RowReader:
    """Gives each kind of warning once, since it is called for every step."""

    def __init__(self, config: DatasetConfig, max_seq_len: int) -> None:
        # Whether a column marks bad rows or names classes may show only over several calls.
        self._flags = RowFlags(
            config.model_copy(update={"path": _Call.name}), lambda note, *_: self._warn(note)
        )
        self._limit = max_seq_len
        self._said: set[str] = set()
        self._embedded_images = TemporaryDirectory(prefix="ft-images-")

    def read(
        self, rows: Sequence[Mapping[str, Any]], config: DatasetConfig, encoding: Encoding
    ) -> tuple[list[list[Example]], dict[str, Any]]:
        """Each row's examples, which are none if it is left out, and the report on the rows. Raises InputError."""
        call = _Call(rows, user_path(config.image_dir or "").absolute())
        folders = {0: call.folder, EMBEDDED: Path(self._embedded_images.name)}
        images = ImageReader([call.folder], folders[EMBEDDED])
        config = config.model_copy(update={"path": call.name})
        flags = None if encoding.questions else self._flags
        RowTokeniser(config, encoding, images, call, lambda _: None, flags).run([call])
        for note in call.report["notes"]:
            self._warn(note)
        if skipped := call.report["first_skipped"]:
            self._warn(
                "some are left out. The first is ",
                f"{skipped[0][1]} A Trainer takes such keys in dataset={{...}}.",
            )
        examples: list[list[Example]] = [[] for _ in rows]
        for document in call.documents:
            files = tuple(folders[image.source] / image.path for image in document.images)
            examples[document.row - 1] += self._fitted(document, files, splits=not config.truncate_texts)
        return examples, call.report

    def _fitted(self, document: Tokenised, images: tuple[Path, ...], *, splits: bool) -> Iterator[Example]:
        ids, targets = document.encoded
        starts: Sequence[int] = [0]
        if len(ids) > self._limit and images:
            raise InputError(
                f"A row with images has {len(ids):,} tokens. Raise max_seq_len from {self._limit}."
            )
        if len(ids) > self._limit and splits and document.kind != Kind.CONVERSATION:
            starts = range(0, len(ids) - 1, self._limit - 1)  # A piece's first token is no target.
        elif len(ids) > self._limit:
            self._warn(f"some lose their end, since they have more than max_seq_len={self._limit} tokens.")
        for start in starts:
            piece = ids[start : start + self._limit].astype(np.int64)
            labels = np.where(targets[start : start + self._limit], piece, IGNORE)
            labels[0] = IGNORE
            if (labels != IGNORE).any():
                yield Example(piece, labels, images)

    def _warn(self, kind: str, detail: str = "") -> None:
        if kind not in self._said:
            self._said.add(kind)
            logger.warning("%s: %s%s", _Call.name, kind, detail)
