"""A preference row as two conversations, or two texts, that differ only in their answer."""

import os
import re
from typing import Any

from ft_recipes.data.columns import Layout
from ft_recipes.data.formats import Continuation, Conversation, read_conversation
from ft_recipes.data.messages import Message, spelt_turns
from ft_recipes.data.records import BadRow, MarkedBad, check_limits

_SIDES = ("chosen", "rejected")
_LAST_WORD = re.compile(r"\s*\S*\Z")
_LONGEST_WORD = 100


def read_pair(values: dict[str, Any], layout: Layout) -> list[Conversation] | list[Continuation]:
    """The chosen side, then the rejected. Only their answers are targets. Raises BadRow."""
    columns = [layout.columns[side] for side in _SIDES]
    if _is_two_texts(values, layout):
        return _continuations(values, columns)
    (chosen, chosen_start), (rejected, rejected_start) = (
        read_conversation(values, layout, side, train_on_input=False) for side in _SIDES
    )
    shared = 0
    # The last turn is an answer even where both sides agree on it.
    for first, second in zip(chosen.messages[:-1], rejected.messages[:-1], strict=False):
        if _said(first) != _said(second):
            break
        shared += 1
    if shared < max(chosen_start, rejected_start):
        raise BadRow(
            f"its prompt differs from the chosen one's at message {shared + 1}, so their answers cannot be "
            "compared. Give both the same prompt.",
            columns[1],
        )
    for side, column in zip((chosen, rejected), columns, strict=True):
        for message in side.messages[:shared]:
            if message["role"] == "assistant":
                message["weight"] = 0
        answers = [message for message in side.messages[shared:] if message["role"] == "assistant"]
        if not answers:
            raise BadRow("it has no assistant turn after the prompt. Add one, or remove the row.", column)
        if all(answer.get("weight") == 0 for answer in answers):
            raise MarkedBad("its answer is marked as not to be trained on, so the pair is left out.", column)
    return [chosen, rejected]


def _said(message: Message) -> Message:
    return {**message, "weight": None, "images": [image.value for image in message.get("images", ())]}


def _is_two_texts(values: dict[str, Any], layout: Layout) -> bool:
    """Any third text in the row may be a prompt under a name that is not known."""
    texts = {column for column, value in values.items() if isinstance(value, str)} - set(layout.flags)
    is_bare = layout.columns.keys() <= {*_SIDES, "label"}
    if not is_bare or texts != {layout.columns[side] for side in _SIDES}:
        return False
    return not any(spelt_turns(values[column], column) for column in texts)


def _continuations(values: dict[str, Any], columns: list[str]) -> list[Continuation]:
    """The prompt is the whole words that both texts start with."""
    for column in columns:
        check_limits(values[column], column)
    texts = [values[column] for column in columns]
    shared = os.path.commonprefix(texts)  # noqa: RUF071  (these are not paths)
    if not all(text[len(shared) :][:1].isspace() or text == shared for text in texts):
        word = _LAST_WORD.search(shared, max(0, len(shared) - _LONGEST_WORD))
        # A script that has no spaces is cut where the texts part.
        if word and word[0][:1].isspace():
            shared = shared[: word.start()]
        elif shared.isascii():
            shared = ""
    if not shared.strip():
        raise BadRow(
            "there is no prompt for it, and the rejected text starts differently. "
            "Name the prompt's column with column_map: {input: COLUMN}.",
            columns[0],
        )
    return [Continuation(text, len(shared)) for text in texts]
