"""Marks put into a conversation, to see where a template puts each part and whether it leaves one out."""

import re
from collections.abc import Iterable, Sequence
from itertools import count
from typing import Any, NamedTuple

from ft_models.text.template import ChatError, Message

# Letters and digits pass unchanged through trimming and JSON escaping.
MARK = re.compile(r"qzft\d*tfzq")
_BREAK = "qzfttfzq"
_LAST_TAG = re.compile(r"</?\w+>$")
REASONING = "reasoning_content"


class Part(NamedTuple):
    """Something that must appear in the rendered text."""

    description: str
    mark: str
    is_reasoning: bool = False


class Marked(NamedTuple):
    """A message or the tool definitions: as given, and with a mark on each part."""

    plain: Any
    marked: Any
    parts: list[Part]


def mark(number: int) -> str:
    return f"qzft{number}tfzq"


def unmark(text: str) -> str:
    return MARK.sub("", text)


class Marker:
    """Puts a mark at the end of each text and of each function's name.

    Terminators inside them are broken up, so that any left in the rendered text are the template's.
    """

    def __init__(self, terminators: re.Pattern[str], first: int = 0) -> None:
        self._terminators = terminators
        self._marks = map(mark, count(first))

    def message(self, message: Message, number: int) -> Marked:
        marked, parts = _break_up(dict(message), self._terminators), []
        descriptions = {
            "content": f"message {number} ({message['role']})",
            REASONING: f"the reasoning of message {number}",
        }
        for key, description in descriptions.items():
            if (text := marked.get(key)) and not text.isspace():
                parts.append(Part(description, next(self._marks), key == REASONING))
                end = _end_of_words(text)
                marked[key] = text[:end] + parts[-1].mark + text[end:]
        if calls := marked.get("tool_calls"):
            marked["tool_calls"] = self._named(calls, f"the tool call in message {number}", parts)
        return Marked(message, marked, parts)

    def tools(self, tools: Sequence[Message]) -> Marked:
        parts: list[Part] = []
        marked = self._named(_break_up(list(tools), self._terminators), "the tool definitions", parts)
        return Marked(tools, marked, parts)

    def _named(self, entries: list[Any], description: str, parts: list[Part]) -> list[Any]:
        for entry in entries:
            parts.append(Part(description, next(self._marks)))
            entry.get("function", entry)["name"] += parts[-1].mark
        return entries


def missing(parts: Iterable[Part], text: str) -> list[Part]:
    found = set(MARK.findall(text))
    return [part for part in parts if part.mark not in found]


def marked_position(marked_text: str, position: int) -> int:
    """Where a position of the text without marks lies in the text with them."""
    for found in MARK.finditer(marked_text):
        if found.start() > position:
            break
        position += len(found[0])
    return position


def left_out(what: str) -> ChatError:
    return ChatError(
        f"the model's chat template leaves out {what}, which the model would then never see. "
        "Remove it from the data, or set chat_template to one that writes it."
    )


def _end_of_words(content: str) -> int:
    """Templates trim texts and test them for a closing tag, so a mark goes before both."""
    end = len(content.rstrip())
    if content[end - 1] == ">" and (tag := _LAST_TAG.search(content, max(0, end - 40), end)):
        return len(content[: tag.start()].rstrip()) or end
    return end


def _break_up(value: Any, terminators: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        return terminators.sub(lambda found: found[0][0] + _BREAK + found[0][1:], value)
    if isinstance(value, dict):
        return {_break_up(key, terminators): _break_up(item, terminators) for key, item in value.items()}
    if isinstance(value, list):
        return [_break_up(item, terminators) for item in value]
    return value
