"""Finds the assistant's turns in a rendered conversation, with no help from the template.

A conversation is rendered twice, as it is and with marks. A turn starts where the generation prompt would
end after the previous message's mark, and runs through the first terminator after its own mark. Both are
looked up in the whole text, so it does not matter that some templates rewrite earlier turns.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ft_models.text.marks import MARK, Layout, Marked, left_out, mark_conversation
from ft_models.text.probe import probe
from ft_models.text.template import ChatError, ChatTemplate, Message
from ft_models.text.vocabulary import Vocabulary, any_of, shared_length

Span = tuple[int, int]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_TAG_OR_LINE_END = re.compile(r"</?\w+>|\n")
_LONGEST_REMEMBERED_GAP = 200
_MOST_REMEMBERED_GAPS = 1000
# About a second's work.
_MOST_MESSAGES_IN_PROMPTS = 50_000

SPECIAL_TEXT = (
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
TEXT_TERMINATOR = (
    "the end of a turn or text is not read as one token by this tokenizer, so generation will not stop "
    "there. Check that the chat template and tokenizer belong to this model, or set added_tokens."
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
    first_ids: tuple[int, ...] = ()
    """Tokens to put before those of the text."""


@dataclass
class _Prompts:
    """One conversation's prompts. Rendering one for each turn would take quadratic time."""

    lead_ins: dict[tuple[str, str], str] = field(default_factory=dict)
    """By the role of the message before, and what follows its mark."""
    messages_rendered: int = 0


class TurnFinder:
    def __init__(self, template: ChatTemplate, vocabulary: Vocabulary, stop_tokens: Sequence[str]) -> None:
        self._template = template
        self._vocabulary = vocabulary
        self._turn_starts: dict[tuple[str, str], int] = {}
        self._habits = probe(template, vocabulary, stop_tokens)
        self.terminators = list(dict.fromkeys([*self._habits.terminators, *stop_tokens]))
        self._terminator = any_of(self.terminators)

    def prompt(self, messages: Sequence[Message], tools: Sequence[Message]) -> str:
        marked = self._mark(messages, tools)
        # Only for its check that nothing is left out.
        Layout(self._text(marked.messages, marked.tools, prompt=True), marked)
        return self._text(messages, tools, prompt=True)

    def render(self, messages: Sequence[Message], tools: Sequence[Message], train_on_input: bool) -> Rendered:
        text = self._text(messages, tools)
        marked = self._mark(messages, tools)
        layout = Layout(self._text(marked.messages, marked.tools), marked)
        if MARK.sub("", layout.text) != text:
            raise _cannot_tell("it changes this conversation's text in a way that cannot be followed")

        find_special = self._vocabulary.special_pattern.findall
        spelt = [token for message in messages for token in find_special(message["content"])]
        image_tokens = {message.get("image_token") for message in messages}
        notes = [SPECIAL_TEXT] if set(spelt) - image_tokens else []
        trained, untrained = [], []
        prompts = _Prompts()
        for index, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            marked_start = self._start(index, marked, layout, prompts)
            marked_end, terminator = self._end(index, marked, layout, marked_start)
            start, end = layout.unmarked(marked_start), layout.unmarked(marked_end)
            if terminator is None and index == len(messages) - 1 and self.terminators:
                text = text[:end] + self.terminators[0]
                end = len(text)
                notes.append(_UNTERMINATED)
            elif terminator is not None and not self._vocabulary.ends_with_token(text, end, terminator):
                notes.append(TEXT_TERMINATOR)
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

    def _text(self, messages: Sequence[Message], tools: Sequence[Message], *, prompt: bool = False) -> str:
        return self._template.render(self._habits.dialect.translate(messages), tools, prompt=prompt)

    def _mark(self, messages: Sequence[Message], tools: Sequence[Message]) -> Marked:
        if self._habits.loses_arguments and any(message.get("tool_calls") for message in messages):
            raise left_out("the arguments of tool calls")
        return mark_conversation(messages, tools, self._terminator)

    def _start(self, index: int, marked: Marked, layout: Layout, prompts: _Prompts) -> int:
        message = marked.messages[index]
        previous_role = marked.messages[index - 1]["role"] if index else ""
        previous_mark, after_previous = layout.before(index)
        content = message["content"].strip()
        text_start = -1
        if content and not message.get("tool_calls") and not any(map(message.get, REASONING_KEYS)):
            text_start = layout.text.find(content, after_previous, layout.ends[index][0] + len(content))

        # Many templates cannot write a prompt that follows no message.
        if index == 0 and text_start >= 0:
            return text_start

        if text_start < 0:
            previous = marked.messages[index - 1]["content"] if index else ""
            adjoins = bool(previous_mark) and previous_mark in previous
            key = (previous_role, previous.partition(previous_mark)[2] if adjoins else "")
            lead_in = prompts.lead_ins.get(key) if adjoins else None
            if lead_in is None or not layout.text.startswith(lead_in, after_previous):
                lead_in = self._lead_in(index, marked, previous_mark, prompts)
            if adjoins:
                prompts.lead_ins[key] = lead_in
            following = layout.text[after_previous : after_previous + len(lead_in)]
            # A default system turn, which that prompt lacks, would be taken for the assistant's.
            if index == 0 and following != lead_in:
                raise _cannot_tell("the conversation opens with an assistant turn that is not plain text")
            return after_previous + _shared_words(lead_in, following)

        gap = layout.text[after_previous:text_start]
        key = (previous_role, gap)
        if key in self._turn_starts:
            return after_previous + self._turn_starts[key]
        lead_in = self._lead_in(index, marked, previous_mark, prompts)
        offset = len(lead_in) if gap.startswith(lead_in) else len(gap)
        if not self._habits.has_generation_prompt and gap[offset:].strip():
            offset = len(gap)
        # The same few gaps recur in every row, and remembering them saves a rendering for each turn.
        if len(gap) <= _LONGEST_REMEMBERED_GAP and len(self._turn_starts) < _MOST_REMEMBERED_GAPS:
            self._turn_starts[key] = offset
        return after_previous + offset

    def _lead_in(self, index: int, marked: Marked, previous_mark: str, prompts: _Prompts) -> str:
        """What the template writes between the previous mark and the point where generation starts."""
        prompts.messages_rendered += index
        if prompts.messages_rendered > _MOST_MESSAGES_IN_PROMPTS:
            raise ChatError(
                "the conversation has too many empty turns, or turns that the chat template rewrites, for "
                "its length. Remove the empty turns, or split it."
            )
        prompt = self._text(marked.messages[:index], marked.tools, prompt=True)
        if previous_mark not in prompt:
            raise _cannot_tell(f"its prompt for message {index + 1} lacks the message before")
        return prompt[prompt.index(previous_mark) + len(previous_mark) :]

    def _end(self, index: int, marked: Marked, layout: Layout, start: int) -> tuple[int, str | None]:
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
        "Change the conversation, or choose another template with chat_template."
    )
