"""A tokenizer.model and the settings beside it, as the contents of a tokenizer.json."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ft_models.errors import ModelError
from ft_models.text import files
from ft_models.text.definition import Converted, Json, added_token, start_with
from ft_models.text.sentencepiece_model import Prefix, convert_sentencepiece
from ft_models.text.tiktoken_model import convert_tiktoken, is_tiktoken

_WIDEST_GAP = 100_000


def convert_model_file(path: Path, settings: Mapping[str, Any]) -> tuple[bytes, dict[str, str]]:
    """Returns the definition, and the file's own `bos_token` and the like. Raises ModelError."""
    try:
        data = path.read_bytes()
        if data.startswith(b"version https://git-lfs"):
            raise ValueError("it is a Git LFS pointer")
        if is_tiktoken(data):
            converted = convert_tiktoken(data)
        else:
            converted = convert_sentencepiece(data, prefix=_prefix(settings))
    except (OSError, ValueError) as error:
        raise ModelError(
            f"{path} cannot be read ({error}). Download the model again, or put its tokenizer.json there."
        ) from error

    names = converted.names | files.token_names(settings)
    added = _added_tokens(path.parent, converted, settings, names)
    by_id = dict(enumerate(converted.pieces)) | {token["id"]: token["content"] for token in added}
    if max(by_id) > len(by_id) + _WIDEST_GAP:
        raise ModelError(
            f"{path.parent} gives an added token the id {max(by_id)}. Mend tokenizer_config.json."
        )
    # The library numbers an added token by itself unless the vocabulary has it, so gaps are filled.
    pieces = [by_id.get(index, f"<|unused_{index}|>") for index in range(max(by_id) + 1)]
    ids = {piece: index for index, piece in enumerate(pieces)}
    if len(ids) != len(pieces):
        twice = next(piece for index, piece in enumerate(pieces) if ids[piece] != index)
        raise ModelError(
            f"The tokenizer files in {path.parent} give {twice!r} two ids. Use those of one model."
        )

    model = dict(converted.pipeline["model"])
    if converted.scores is None:
        renamed = set(converted.pieces) - ids.keys()
        merges = [
            pair for pair in model["merges"] if not renamed or renamed.isdisjoint((*pair, "".join(pair)))
        ]
        model |= {"vocab": ids, "merges": merges}
    else:
        scores = converted.scores + [0.0] * (len(pieces) - len(converted.scores))
        model["vocab"] = list(zip(pieces, scores, strict=True))
    start = names.get("bos_token") if settings.get("add_bos_token") is not False else None
    definition = {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": added,
        **converted.pipeline,
        "post_processor": start_with(start, ids[start]) if start and start in ids else None,
        "model": model,
    }
    own_names = {name: token for name, token in converted.names.items() if token in ids}
    return json.dumps(definition, ensure_ascii=False).encode(), own_names


def _prefix(settings: Mapping[str, Any]) -> Prefix:
    if settings.get("add_prefix_space") is False:
        return "never"
    # The templates of such models write the space after a special token themselves.
    return "first" if settings.get("legacy") is False else "always"


def _added_tokens(
    folder: Path, converted: Converted, settings: Mapping[str, Any], names: Mapping[str, str]
) -> list[Json]:
    listed = files.listed_tokens(folder, settings)
    named = {*names.values(), *files.extra_special_tokens(settings)}
    # The settings may give one of the file's special tokens another place, as early Llama 3 does.
    moved = {flags["content"] for flags in listed.values()}
    tokens: dict[int, Mapping[str, Any]] = {
        **{index: {"content": piece} for index, piece in enumerate(converted.pieces) if piece in named},
        **{index: {"content": token} for index, token in converted.special.items() if token not in moved},
        **listed,
    }
    special = named | set(converted.special.values())
    return [
        # Normalising would put SentencePiece's prefix before the token, which then matches only after a space.
        added_token(
            index, flags["content"], {"special": flags["content"] in special, **flags, "normalized": False}
        )
        for index, flags in sorted(tokens.items())
    ]
