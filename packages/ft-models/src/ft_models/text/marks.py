"""Marks put into a conversation, to see where a template puts each part and whether it leaves one out."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from ft_models.text.template import Message

# Letters and digits pass unchanged through trimming and JSON escaping.
MARK = re.compile(r"qzft\d*tfzq")
_BREAK = "qzfttfzq"
_LAST_TAG = re.compile(r"</?\w+>$")
TOOL_DEFINITIONS = -1


class Part(NamedTuple):
    """Something that must appear in the rendered text."""

    message: int
    description: str
    mark: str


class Marked(NamedTuple):
    messages: list[dict[str, Any]]
    tools: list[Message]
    parts: list[Part]


def mark(number: int) -> str:
    return f"qzft{number}tfzq"


def mark_conversation(
    messages: Sequence[Message], tools: Sequence[Message], terminators: re.Pattern[str]
) -> Marked:
    """Copy a conversation with a mark at the end of each text and of each function's name.

    Terminators inside it are broken up, so that any left in the rendered text are the template's.
    """
    parts: list[Part] = []

    def new_mark(message: int, description: str) -> str:
        parts.append(Part(message, description, mark(len(parts))))
        return parts[-1].mark

    def with_marked_name(entry: Message, message: int, description: str) -> Message:
        if "function" in entry:
            return {**entry, "function": with_marked_name(entry["function"], message, description)}
        return {**entry, "name": entry["name"] + new_mark(message, description)}

    marked = []
    for index, original in enumerate(messages):
        message = _break_up(original, terminators)
        if (content := message.get("content")) and not content.isspace():
            end = _end_of_words(content)
            added = new_mark(index, f"message {index + 1} ({message['role']})")
            message["content"] = content[:end] + added + content[end:]
        if calls := message.get("tool_calls"):
            description = f"the tool call in message {index + 1}"
            message["tool_calls"] = [with_marked_name(call, index, description) for call in calls]
        marked.append(message)
    marked_tools = [
        with_marked_name(_break_up(tool, terminators), TOOL_DEFINITIONS, "the tool definitions")
        for tool in tools
    ]
    return Marked(marked, marked_tools, parts)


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
