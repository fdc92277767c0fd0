"""Marks put into a conversation, to see where a template puts each part and whether it leaves one out."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from ft_models.text.template import ChatError, Message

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


class Layout:
    """Where the marks are in a marked rendering. Raises ChatError if one is missing."""

    def __init__(self, text: str, marked: Marked) -> None:
        self.text = text
        found = list(MARK.finditer(text))
        self._all_ends = [match.end() for match in found]
        self._removed = [0, *accumulate(len(match[0]) for match in found)]
        # A function's name may be repeated beside its result; the first one is the call.
        first_ends = {match[0]: match.end() for match in reversed(found)}
        self.ends: dict[int, list[int]] = {}
        for part in marked.parts:
            if part.mark not in first_ends:
                raise left_out(part.description)
            self.ends.setdefault(part.message, []).append(first_ends[part.mark])
        self._ordered = sorted((first_ends[part.mark], part.message, part.mark) for part in marked.parts)
        self._ordered_ends = [end for end, _, _ in self._ordered]

    def before(self, index: int) -> tuple[str, int]:
        """The last mark before message `index`, and where it ends."""
        following = index if index in self.ends else min((m for m in self.ends if m > index), default=None)
        position = len(self.text) if following is None else min(self.ends[following]) - 1
        count = bisect_right(self._ordered_ends, position)
        while count and self._ordered[count - 1][1] >= index:
            count -= 1
        return (self._ordered[count - 1][2], self._ordered_ends[count - 1]) if count else ("", 0)

    def next_foreign(self, index: int, position: int) -> int:
        """The end of the first mark after `position` that is not of message `index`."""
        count = bisect_right(self._ordered_ends, position)
        while count < len(self._ordered) and self._ordered[count][1] == index:
            count += 1
        return self._ordered_ends[count] if count < len(self._ordered) else len(self.text)

    def unmarked(self, position: int) -> int:
        return position - self._removed[bisect_right(self._all_ends, position)]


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
