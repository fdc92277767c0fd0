"""Finds the assistant's turns in a rendered conversation, with no help from the template.

A conversation is rendered twice, as it is and with marks. A turn starts where the generation prompt would
end after the previous message's mark, and runs through the first terminator after its own mark. Both are
looked up in the whole text, so it does not matter that some templates rewrite earlier turns.
"""

import json
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from ft_models.text.marks import MARK, Marked, mark, mark_conversation
from ft_models.text.template import ChatError, ChatTemplate, Message
from ft_models.text.vocabulary import Vocabulary, any_of, shared_length

Span = tuple[int, int]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_TAG_OR_LINE_END = re.compile(r"</?\w+>|\n")
_LONGEST_REMEMBERED_GAP = 200
_MOST_REMEMBERED_GAPS = 1000

_SPECIAL_TEXT = (
    "the text spells one of the model's special tokens, which is read as that token, as it is at inference. "
    "Remove it if it is not meant as one."
)
_SHORTENED = (
    "the chat template leaves out part of an assistant turn, such as the reasoning of earlier turns. "
    "To train on the reasoning of every turn, end a row at each."
)
_UNTERMINATED = (
    "the chat template does not end the last turn with a token, so one was added: "
    "without it the model would not learn to stop."
)
_TEXT_TERMINATOR = (
    "the chat template ends turns with text that is not a token of this tokenizer, "
    "so generation will not stop there. Check that the template belongs to this model."
)


class Rendered(NamedTuple):
    """A text ready to be tokenised."""

    text: str
    targets: list[Span]
    """The ranges of characters to train on."""
    notes: tuple[str, ...] = ()
    """What its author should be told."""
    chat_token_ids: frozenset[int] = frozenset()
    """The special tokens that the chat template wrote."""


class TurnFinder:
    def __init__(self, template: ChatTemplate, vocabulary: Vocabulary, stop_tokens: Sequence[str]) -> None:
        self._template = template
        self._vocabulary = vocabulary
        self._turn_starts: dict[tuple[str, str], int] = {}
        ends, self._has_prompt = _probe(template, vocabulary, stop_tokens)
        self.terminators = list(dict.fromkeys([*ends, *stop_tokens]))
        self._terminator = any_of(self.terminators)

    def render(self, messages: Sequence[Message], tools: Sequence[Message], train_on_input: bool) -> Rendered:
        failures = []
        for dialect in _DIALECTS:
            try:
                return self._render(messages, tools, train_on_input, dialect)
            except ChatError as error:
                failures.append(error)
        raise failures[0]

    def prompt(self, messages: Sequence[Message], tools: Sequence[Message]) -> str:
        marked = mark_conversation(messages, tools, self._terminator)
        failures = []
        for dialect in _DIALECTS:
            try:
                _Layout(self._template.render(dialect(marked.messages), marked.tools, prompt=True), marked)
                return self._template.render(dialect(messages), tools, prompt=True)
            except ChatError as error:
                failures.append(error)
        raise failures[0]

    def _render(
        self, messages: Sequence[Message], tools: Sequence[Message], train_on_input: bool, dialect: "_Dialect"
    ) -> Rendered:
        text = self._template.render(dialect(messages), tools)
        marked = mark_conversation(messages, tools, self._terminator)
        layout = _Layout(self._template.render(dialect(marked.messages), marked.tools), marked)
        if MARK.sub("", layout.text) != text:
            raise _cannot_tell("it changes this conversation's text in a way that cannot be followed")

        find_special = self._vocabulary.special_pattern.findall
        spelt = [token for message in messages for token in find_special(message["content"])]
        notes = [_SPECIAL_TEXT] if spelt else []
        trained, untrained = [], []
        for index, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            marked_start = self._start(index, marked, layout, dialect)
            marked_end, terminator = self._end(index, marked, layout, marked_start)
            start, end = layout.unmarked(marked_start), layout.unmarked(marked_end)
            if terminator is None and index == len(messages) - 1 and self.terminators:
                text = text[:end] + self.terminators[0]
                end = len(text)
                notes.append(_UNTERMINATED)
            elif terminator is not None and self._vocabulary.id_of(terminator) is None:
                notes.append(_TEXT_TERMINATOR)
            if message.get("weight", 1) == 0:
                untrained.append((start, end))
                continue
            trained.append((start, end))
            if not _says_everything(text[start:end], message):
                notes.append(_SHORTENED)
        targets = _complement(untrained, len(text)) if train_on_input else trained
        in_text = find_special(text)
        written = Counter(in_text) - Counter(spelt) if spelt else in_text
        chat_token_ids = frozenset(self._vocabulary.special[token] for token in written)
        return Rendered(text, targets, tuple(dict.fromkeys(notes)), chat_token_ids)

    def _start(self, index: int, marked: Marked, layout: "_Layout", dialect: "_Dialect") -> int:
        message = marked.messages[index]
        previous_mark, after_previous = layout.before(index)
        content = (message.get("content") or "").strip()
        only_text = not message.get("tool_calls") and not any(map(message.get, REASONING_KEYS))
        text_start = layout.text.find(content, after_previous) if content and only_text else -1
        if text_start < 0:
            lead_in = self._lead_in(index, marked, previous_mark, dialect)
            return after_previous + _shared_words(
                lead_in, layout.text[after_previous : after_previous + len(lead_in)]
            )

        gap = layout.text[after_previous:text_start]
        key = (marked.messages[index - 1]["role"] if index else "", gap)
        if key in self._turn_starts:
            return after_previous + self._turn_starts[key]
        lead_in = self._lead_in(index, marked, previous_mark, dialect)
        offset = len(lead_in) if gap.startswith(lead_in) else len(gap)
        if not self._has_prompt and gap[offset:].strip():
            offset = len(gap)
        # The same few gaps recur in every row, and remembering them saves a rendering for each turn.
        if len(gap) <= _LONGEST_REMEMBERED_GAP and len(self._turn_starts) < _MOST_REMEMBERED_GAPS:
            self._turn_starts[key] = offset
        return after_previous + offset

    def _lead_in(self, index: int, marked: Marked, previous_mark: str, dialect: "_Dialect") -> str:
        """What the template writes between the previous mark and the point where generation starts."""
        prompt = self._template.render(dialect(marked.messages[:index]), marked.tools, prompt=True)
        if previous_mark not in prompt:
            raise _cannot_tell(f"its prompt for message {index + 1} lacks the message before")
        return prompt[prompt.index(previous_mark) + len(previous_mark) :]

    def _end(self, index: int, marked: Marked, layout: "_Layout", start: int) -> tuple[int, str | None]:
        own = layout.ends.get(index, [])
        limit = layout.next_foreign(index, start)
        if not all(start < end <= limit for end in own):
            raise _cannot_tell(f"it mixes message {index + 1} with other messages")
        after_own = max(own, default=start)
        if found := self._terminator.search(layout.text, after_own, limit):
            return found.end(), found[0]
        message = marked.messages[index]
        if message.get("tool_calls") and index == len(marked.messages) - 1:
            return len(layout.text.rstrip()), None
        if message.get("tool_calls") or not own:
            raise _cannot_tell(f"it ends message {index + 1} with none of the model's stop tokens")
        closing_tag = MARK.split(message["content"].rstrip())[-1]
        return after_own + len(closing_tag), None


class _Layout:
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
                raise ChatError(
                    f"the model's chat template leaves out {part.description}, so the model would never see "
                    "it. Use a model whose template supports it, or remove it from the data."
                )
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


def _probe(
    template: ChatTemplate, vocabulary: Vocabulary, stop_tokens: Collection[str]
) -> tuple[list[str], bool]:
    """Return what ends an assistant turn, and whether the template has a generation prompt."""
    messages = [{"role": ("user", "assistant")[index % 2], "content": mark(index)} for index in range(4)]
    for dialect in _DIALECTS:
        try:
            pieces = MARK.split(template.render(dialect(messages)))
            opening = dialect(messages[:1])
            has_prompt = template.render(opening, prompt=True) != template.render(opening)
        except ChatError:
            continue
        if len(pieces) == len(messages) + 1:
            return _terminators(pieces[2], pieces[4], vocabulary, stop_tokens), has_prompt
    return [], True


def _terminators(
    after_earlier: str, after_last: str, vocabulary: Vocabulary, stop_tokens: Collection[str]
) -> list[str]:
    after_both = after_last[: shared_length(after_earlier, after_last)]
    if declared := any_of(stop_tokens).search(after_both):
        return [declared[0]]
    token = any_of(text for text in vocabulary.added if text.strip())
    found = [token.match(after.lstrip()) for after in (after_earlier, after_last)]
    if any(found):
        return [match[0] for match in reversed(found) if match]
    return after_both.split()[:1]


def _shared_words(lead_in: str, text: str) -> int:
    """The length of what both start with, not ending inside a word or a tag."""
    shared = shared_length(lead_in, text)
    if shared < len(lead_in):
        while shared and lead_in[shared - 1] not in "> \n]":
            shared -= 1
    return shared


def _says_everything(turn: str, message: Message) -> bool:
    for key in ("content", *REASONING_KEYS):
        said = (message.get(key) or "").strip()
        # Templates lay out thinking tags in their own way.
        if said not in turn and not all(line.strip() in turn for line in _TAG_OR_LINE_END.split(said)):
            return False
    return True


def _complement(spans: list[Span], length: int) -> list[Span]:
    edges = [0, *(edge for span in spans for edge in span), length]
    return [(start, end) for start, end in zip(edges[::2], edges[1::2], strict=True) if start < end]


def _cannot_tell(reason: str) -> ChatError:
    return ChatError(
        f"the assistant's turns cannot be found in the output of the model's chat template: {reason}. "
        "Change the conversation, or put another template in chat_template.jinja in the model's folder."
    )


def _as_given(messages: Sequence[Message]) -> Sequence[Message]:
    return messages


def _as_api_calls(messages: Sequence[Message]) -> Sequence[Message]:
    """Arguments as JSON text and no content beside a call, as DeepSeek's templates want them."""

    def as_text(call: Message) -> dict[str, Any]:
        function = call["function"]
        arguments = json.dumps(function["arguments"], ensure_ascii=False)
        return {**call, "function": {**function, "arguments": arguments}}

    return [
        {**message, "content": message["content"] or None, "tool_calls": list(map(as_text, calls))}
        if (calls := message.get("tool_calls"))
        else message
        for message in messages
    ]


def _as_parts(messages: Sequence[Message]) -> Sequence[Message]:
    """Content as a list of parts, as the templates of vision models want it."""
    return [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in messages]


_Dialect = Callable[[Sequence[Message]], Sequence[Message]]
_DIALECTS: tuple[_Dialect, ...] = (_as_given, _as_api_calls, _as_parts)
