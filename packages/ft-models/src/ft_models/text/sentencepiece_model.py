"""SentencePiece's tokenizer.model, as in Llama 2, Mistral, Gemma and Phi-3."""

import base64
import re
import struct
from collections.abc import Iterator
from typing import Any, Literal

from ft_models.text.definition import Converted, Json, splits

# Field numbers and values of sentencepiece_model.proto.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _KIND = 1, 2, 3
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_ALGORITHM, _SPACE_AS_SUFFIX, _BYTE_FALLBACK = 3, 24, 35
_UNIGRAM, _BPE = 1, 2
_NAMED_IDS = {"unk_token": (40, 0), "bos_token": (41, 1), "eos_token": (42, 2)}
_CHARACTER_MAP, _DUMMY_PREFIX, _COLLAPSE_SPACES, _ESCAPE_SPACES = 2, 3, 4, 5

Prefix = Literal["always", "first", "never"]

_SPACE = "▁"
_NO_SCORE = bytes(4)


def convert_sentencepiece(data: bytes, *, prefix: Prefix = "always") -> Converted:
    """`prefix` says which stretches between special tokens get the model's leading space. Raises ValueError."""
    try:
        fields = list(_fields(data))
        entries = [dict(_fields(value)) for number, value in fields if number == _PIECES]
        trainer, normalizer = (dict(_fields(dict(fields).get(key, b""))) for key in (_TRAINER, _NORMALIZER))
        pieces = [entry[_TEXT].decode() for entry in entries]
        scores = [struct.unpack("<f", entry.get(_SCORE, _NO_SCORE))[0] for entry in entries]
        kinds = [entry.get(_KIND, _NORMAL) for entry in entries]
        unknown = kinds.index(_UNKNOWN)
    except (LookupError, ValueError, TypeError, AttributeError, struct.error):
        raise ValueError("it is neither a SentencePiece nor a tiktoken file, or it is cut short") from None
    algorithm = trainer.get(_ALGORITHM, _UNIGRAM)
    if (
        algorithm not in (_UNIGRAM, _BPE)
        or trainer.get(_SPACE_AS_SUFFIX)
        or normalizer.get(_ESCAPE_SPACES) == 0
    ):
        raise ValueError("only BPE and unigram models that mark the start of each word are supported")

    prefix = prefix if normalizer.get(_DUMMY_PREFIX, True) else "never"
    whole = [piece for piece, kind in zip(pieces, kinds, strict=True) if kind == _USER_DEFINED]
    model: Json = {"type": "Unigram", "unk_id": unknown}
    if algorithm == _BPE:
        model = {
            "type": "BPE",
            "unk_token": pieces[unknown],
            "fuse_unk": True,
            "ignore_merges": bool(whole),
            "merges": _merges(pieces, scores, kinds),
        }
    model["byte_fallback"] = bool(trainer.get(_BYTE_FALLBACK))
    pipeline = {
        "normalizer": _normalizer(normalizer, prefix == "always"),
        "pre_tokenizer": _pre_tokenizer(whole, prefix == "first"),
        "model": model,
        "decoder": _decoder(prefix != "never"),
    }
    named = {name: trainer.get(*field) for name, field in _NAMED_IDS.items()}
    return Converted(
        pieces,
        {index: pieces[index] for index, kind in enumerate(kinds) if kind in (_UNKNOWN, _CONTROL)},
        {name: pieces[index] for name, index in named.items() if index in range(len(pieces))},
        pipeline,
        scores if algorithm == _UNIGRAM else None,
    )


def _merges(pieces: list[str], scores: list[float], kinds: list[int]) -> list[tuple[str, str]]:
    normal = {piece: index for index, piece in enumerate(pieces) if kinds[index] == _NORMAL}
    merges = [(scores[index], pair) for piece, index in normal.items() for pair in splits(piece, normal)]
    # Among equal scores, as of Llama 2's runs of spaces, SentencePiece goes on growing the leftmost piece.
    merges.sort(key=lambda merge: (-merge[0], -len(merge[1][0])))
    return [pair for _, pair in merges]


def _normalizer(settings: dict[int, Any], prefix_space: bool) -> Json:
    steps: list[Json] = []
    if table := settings.get(_CHARACTER_MAP):
        steps.append({"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table).decode()})
    if settings.get(_COLLAPSE_SPACES, True):
        steps.append({"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "})
        steps.append({"type": "Replace", "pattern": {"Regex": r"\A | \z"}, "content": ""})
    if prefix_space:
        steps.append({"type": "Prepend", "prepend": _SPACE})
    steps.append({"type": "Replace", "pattern": {"String": " "}, "content": _SPACE})
    return {"type": "Sequence", "normalizers": steps}


def _pre_tokenizer(whole: list[str], prefix_first: bool) -> Json | None:
    steps: list[Json] = []
    if prefix_first:
        steps.append({"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": "first", "split": False})
    # User-defined pieces are never split or merged, and the text after one gets no prefix.
    if whole:
        longest_first = sorted(whole, key=len, reverse=True)
        pattern = "|".join(re.sub(r"[\\.^$*+?()\[\]{}|]", r"\\\g<0>", piece) for piece in longest_first)
        steps.append(
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        )
    return {"type": "Sequence", "pretokenizers": steps} if steps else None


def _decoder(prefix_space: bool) -> Json:
    steps: list[Json] = [
        {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if prefix_space:
        steps.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {"type": "Sequence", "decoders": steps}


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """A protocol buffer's fields, as integers or bytes. That is too little to depend on protobuf for."""
    position = 0
    while position < len(message):
        key, position = _varint(message, position)
        number, wire_type = divmod(key, 8)
        if wire_type == 0:
            value, position = _varint(message, position)
            yield number, value
            continue
        size, position = _varint(message, position) if wire_type == 2 else ({1: 8, 5: 4}[wire_type], position)
        if position + size > len(message):
            raise ValueError("cut short")
        yield number, message[position : position + size]
        position += size


def _varint(data: bytes, start: int) -> tuple[int, int]:
    value = 0
    for count in range(10):
        value |= (data[start + count] & 0x7F) << (7 * count)
        if data[start + count] < 0x80:
            return value, start + count + 1
    raise ValueError("not a number")
