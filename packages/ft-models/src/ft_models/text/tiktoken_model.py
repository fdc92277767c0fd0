"""tiktoken's tokenizer.model, as in Llama 3: a token in base64 and its rank on each line."""

import base64
import logging
import re

from ft_models.text.definition import Converted, splits

logger = logging.getLogger(__name__)

_FIRST_LINE = re.compile(rb"[A-Za-z0-9+/]+=* \d+\r?\n")

# The file holds neither of these, so they are Llama 3's.
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SPECIAL = [
    *("begin_of_text", "end_of_text", "reserved_special_token_0", "reserved_special_token_1"),
    *("finetune_right_pad_id", "reserved_special_token_2", "start_header_id", "end_header_id"),
    *("eom_id", "eot_id", "python_tag"),
    *(f"reserved_special_token_{number}" for number in range(3, 248)),
]
_LLAMA3_RANKS = 128_000


def is_tiktoken(data: bytes) -> bool:
    return bool(_FIRST_LINE.match(data))


def convert_tiktoken(data: bytes) -> Converted:
    """Raises ValueError."""
    ranks, letters = {}, _byte_letters()
    for number, line in enumerate(data.splitlines(), 1):
        if not line.strip():
            continue
        try:
            token, rank = line.split()
            ranks[base64.b64decode(token, validate=True).decode("latin-1").translate(letters)] = int(rank)
        except ValueError:
            raise ValueError(f"line {number} is not a token in base64 and its rank") from None
    if sorted(ranks.values()) != list(range(len(ranks))):
        raise ValueError("its ranks have gaps or repeats")
    if not all(letter in ranks for letter in letters):
        raise ValueError("it lacks a token for some bytes")
    if len(ranks) != _LLAMA3_RANKS:
        logger.warning(
            "tokenizer.model has %s tokens, so it is not Llama 3's. A tiktoken file does not say how text is "
            "split into words; Llama 3's rule is used. If this model has another, add its tokenizer.json.",
            f"{len(ranks):,}",
        )

    pieces = sorted(ranks, key=ranks.__getitem__)
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    words = {"type": "Split", "pattern": {"Regex": _WORDS}, "behavior": "Isolated", "invert": False}
    merges = [pair for piece in pieces for pair in splits(piece, ranks)]
    pipeline = {
        "normalizer": None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [words, as_bytes]},
        # tiktoken takes a word that is a token as it is, whether or not merging would reach it.
        "model": {"type": "BPE", "ignore_merges": True, "merges": merges},
        "decoder": as_bytes,
    }
    special = {index: f"<|{name}|>" for index, name in enumerate(_SPECIAL, len(pieces))}
    names = {"bos_token": "<|begin_of_text|>", "eos_token": "<|end_of_text|>"}
    return Converted(pieces, special, names, pipeline)


def _byte_letters() -> list[str]:
    """How tokenizer.json spells each byte: as itself if it is visible, or else as a letter past 255."""
    spare = iter(range(256, 512))
    return [chr(byte if chr(byte).isprintable() and byte != 32 else next(spare)) for byte in range(256)]
