"""Hashes by which rows with the same prompt find each other, whatever the template or the targets."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from ft_recipes.data.messages import Message

_GREETING_SHARE = 0.1


class Prompt(NamedTuple):
    opening: int
    """What the user says before the first answer. Every later prompt of the conversation contains it."""
    context: int
    """All that comes before the last answer, the system turn included."""


def of_text(text: str) -> Prompt:
    key = _hash([text])
    return Prompt(key, key)


def of_conversation(messages: Sequence[Message], images: Sequence[str], kwargs: object) -> Prompt:
    """`images` has the digests of the conversation's images, in order."""
    roles = [message["role"] for message in messages]
    first = roles.index("user") if "user" in roles else 0
    answers = [index for index in range(first, len(roles)) if roles[index] == "assistant"] or [len(roles)]

    def said(start: int, end: int) -> list[str]:
        count = sum(m["content"].count(m["image_token"]) for m in messages[:end] if "image_token" in m)
        return [*(message["content"] for message in messages[start:end]), *images[:count]]

    last_question = max((index for index, role in enumerate(roles) if role == "user"), default=first)
    return Prompt(_hash(said(first, answers[0])), _hash([*said(0, last_question + 1), repr(kwargs or "")]))


def telling_field(rows: Sequence[NDArray[np.void]]) -> str:
    """The field of Prompt to compare these rows by. Where most open with one of a few greetings, those tell nothing."""
    openings = np.concatenate([each["opening"] for each in rows])
    counts = np.unique(openings, return_counts=True)[1]
    greetings = counts[(counts > 1) & (counts > _GREETING_SHARE * len(openings))]
    return "context" if 2 * greetings.sum() > len(openings) else "opening"


def _hash(texts: Sequence[str]) -> int:
    return xxh3_64_intdigest(" ".join(" ".join(texts).split()).encode(errors="surrogatepass"))
