"""Learns a chat template's habits by rendering small conversations with it."""

import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

from ft_models.text.marks import MARK, mark
from ft_models.text.template import ChatError, ChatTemplate, Message
from ft_models.text.vocabulary import Vocabulary, any_of, shared_length

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}}
_TOOL = {"type": "function", "function": {"name": "f", "description": "A tool", "parameters": _PARAMETERS}}
# Mistral's templates want nine characters.
_CALL_ID = "123456789"


class Dialect(NamedTuple):
    """The shape in which a template wants its messages."""

    content_as_parts: bool = False
    arguments_as_text: bool = False
    null_beside_calls: bool = False
    images_as_parts: bool = False

    def translate(self, messages: Sequence[Message]) -> Sequence[Message]:
        return [self._message(dict(message)) for message in messages] if any(self) else messages

    def _message(self, message: dict[str, Any]) -> Message:
        calls = message.get("tool_calls")
        if calls and self.arguments_as_text:
            message["tool_calls"] = [_with_text_arguments(call) for call in calls]
        image_token = message.pop("image_token", None)
        if calls and self.null_beside_calls and not message["content"]:
            message["content"] = None
        elif image_token and self.images_as_parts:
            message["content"] = _parts(message["content"], image_token)
        elif self.content_as_parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        return message


class Habits(NamedTuple):
    dialect: Dialect
    terminator: str
    """What the template ends a last answer with; empty if nothing."""
    after_answer: str
    after_call: str
    """The stop token that opens the next turn, where there is one: some formats end a turn with nothing else."""
    loses_arguments: bool
    """It writes a tool call's name, and not its arguments."""


def probe(template: ChatTemplate, vocabulary: Vocabulary, stop_tokens: Collection[str]) -> Habits:
    messages = [{"role": ("user", "assistant")[index % 2], "content": mark(index)} for index in range(4)]
    dialect, after_earlier, after_last = Dialect(), "", ""
    for candidate in (Dialect(), Dialect(content_as_parts=True)):
        with suppress(ChatError):
            pieces = MARK.split(template.render(candidate.translate(messages)))
            if len(pieces) == len(messages) + 1:
                dialect = candidate._replace(images_as_parts=_takes_images(template))
                after_earlier, after_last = pieces[2], pieces[4]
                break
    dialect, loses_arguments = _probe_calls(template, dialect)
    stop = any_of(stop_tokens)
    after_answer, after_call = (
        found[0] if (found := stop.match(following.lstrip())) else ""
        for following in (after_earlier, _after_call(template, dialect))
    )
    terminator = _terminator(after_earlier, after_last, vocabulary, stop)
    return Habits(dialect, terminator, after_answer, after_call, loses_arguments)


def _terminator(after_earlier: str, after_last: str, vocabulary: Vocabulary, stop: re.Pattern[str]) -> str:
    """Only the last turn shows what the model writes. An earlier one may end with a mere separator."""
    after_both = after_last[: shared_length(after_earlier, after_last)]
    # A closing tag may come before the stop token. White space may not: what follows it is no turn's end.
    adjoining = next(iter(after_both.split()), "")
    token = any_of(text for text in vocabulary.added if text.strip())
    found = stop.search(adjoining) or token.match(after_last.lstrip())
    return found[0] if found else adjoining


def _after_call(template: ChatTemplate, dialect: Dialect) -> str:
    called = _calling("f", "a")
    answered = [*called, {"role": "tool", "content": "b", "tool_call_id": _CALL_ID}]
    try:
        before, after = (template.render(dialect.translate(each), [_TOOL]) for each in (called, answered))
    except ChatError:
        return ""
    return after[shared_length(before, after) :]


def _calling(name: str, value: str) -> list[Message]:
    call = {"id": _CALL_ID, "type": "function", "function": {"name": name, "arguments": {"key": value}}}
    return [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "", "tool_calls": [call]}]


def _takes_images(template: ChatTemplate) -> bool:
    """Whether it writes an image part as a token. Any other template gets that token inside the text."""
    try:
        with_image, without = (
            template.render([{"role": "user", "content": _parts(text, "<image>")}])
            for text in ("<image>" + mark(0), mark(0))
        )
    except ChatError:
        return False
    return with_image != without and mark(0) in with_image and "'image'" not in with_image


def _parts(content: str, image_token: str) -> list[Message]:
    parts: list[Message] = []
    for number, text in enumerate(content.split(image_token)):
        parts += [{"type": "image"}] if number else []
        parts += [{"type": "text", "text": text}] if text else []
    return parts


def _probe_calls(template: ChatTemplate, dialect: Dialect) -> tuple[Dialect, bool]:
    name, value = mark(0), mark(1)
    writes_name = False
    for as_text, null in product((False, True), repeat=2):
        candidate = dialect._replace(arguments_as_text=as_text, null_beside_calls=null)
        try:
            text = template.render(candidate.translate(_calling(name, value)), [_TOOL])
        except ChatError:
            continue
        writes_name |= name in text
        # The wrong shape shows as Python's repr of an object, or as JSON text quoted a second time.
        if value in text and f"'key': '{value}'" not in text and f'\\"{value}\\"' not in text:
            return candidate, False
    return dialect, writes_name


def _with_text_arguments(call: Message) -> Message:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return {**call, "function": {**call["function"], "arguments": arguments}}
