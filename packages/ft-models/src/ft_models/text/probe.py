"""Learns a chat template's habits by rendering small conversations with it."""

import json
from collections.abc import Collection, Sequence
from itertools import product
from typing import Any, NamedTuple

from ft_models.text.marks import MARK, mark
from ft_models.text.template import ChatError, ChatTemplate, Message
from ft_models.text.vocabulary import Vocabulary, any_of, shared_length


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
    terminators: list[str]
    """What ends an assistant turn. The one for the last turn comes first."""
    has_generation_prompt: bool
    loses_arguments: bool
    """It writes a tool call's name, and not its arguments."""


def probe(template: ChatTemplate, vocabulary: Vocabulary, stop_tokens: Collection[str]) -> Habits:
    messages = [{"role": ("user", "assistant")[index % 2], "content": mark(index)} for index in range(4)]
    for dialect in (Dialect(), Dialect(content_as_parts=True)):
        try:
            pieces = MARK.split(template.render(dialect.translate(messages)))
            opening = dialect.translate(messages[:1])
            has_prompt = template.render(opening, prompt=True) != template.render(opening)
        except ChatError:
            continue
        if len(pieces) == len(messages) + 1:
            terminators = _terminators(pieces[2], pieces[4], vocabulary, stop_tokens)
            dialect, loses_arguments = _probe_calls(template, dialect)
            dialect = dialect._replace(images_as_parts=_takes_images(template))
            return Habits(dialect, terminators, has_prompt, loses_arguments)
    dialect, loses_arguments = _probe_calls(template, Dialect())
    return Habits(dialect, [], True, loses_arguments)


def _terminators(
    after_earlier: str, after_last: str, vocabulary: Vocabulary, stop_tokens: Collection[str]
) -> list[str]:
    after_both = after_last[: shared_length(after_earlier, after_last)]
    token = any_of(text for text in vocabulary.added if text.strip())
    # A closing tag may come before the stop token. A separator may not: what follows it is no turn's end.
    adjoining = after_both.split()[:1]
    if adjoining and (declared := any_of(stop_tokens).search(adjoining[0])):
        return [declared[0]]
    found = [token.match(after.lstrip()) for after in (after_last, after_earlier)]
    return [match[0] for match in found if match] or adjoining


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
    parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}}
    tool = {"type": "function", "function": {"name": "f", "description": "A tool", "parameters": parameters}}
    call = {"id": "123456789", "type": "function", "function": {"name": name, "arguments": {"key": value}}}
    messages: list[Message] = [
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
    ]
    writes_name = False
    for as_text, null in product((False, True), repeat=2):
        candidate = dialect._replace(arguments_as_text=as_text, null_beside_calls=null)
        try:
            text = template.render(candidate.translate(messages), [tool])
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
