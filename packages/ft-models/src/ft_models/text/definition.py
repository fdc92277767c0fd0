"""A tokenizer as the contents of a tokenizer.json, whichever file it came from.

One form serves training and the export, so the saved tokenizer gives the ids that were trained on.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

Json = dict[str, Any]


class Converted(NamedTuple):
    """A tokenizer.model, before the settings beside it are applied."""

    pieces: list[str]
    """By id."""
    special: dict[int, str]
    names: dict[str, str]
    """`bos_token` and the like."""
    pipeline: Json
    """The normalizer, pre-tokenizer, model and decoder. The model lacks its vocabulary."""
    scores: list[float] | None = None
    """Only a unigram model has them."""


def added_token(index: int, content: str, flags: Mapping[str, Any]) -> Json:
    keys = ("single_word", "lstrip", "rstrip", "normalized", "special")
    return {"id": index, "content": content, **{key: bool(flags.get(key)) for key in keys}}


def splits(piece: str, pieces: Mapping[str, int]) -> Iterable[tuple[str, str]]:
    """The pairs of pieces that make up `piece`, the longest left one first."""
    for cut in range(len(piece) - 1, 0, -1):
        if piece[:cut] in pieces and piece[cut:] in pieces:
            yield piece[:cut], piece[cut:]


def start_with(token: str, index: int) -> Json:
    """A post-processor that puts `token` before each text."""
    start = {"SpecialToken": {"id": token, "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [start, first],
        "pair": [start, first, start, second],
        "special_tokens": {token: {"id": token, "ids": [index], "tokens": [token]}},
    }
