"""A conversation as training examples, in which each assistant turn follows exactly its own prompt.

A turn joins the example before it if its prompt starts with that example. Where the template has rewritten
the history, it starts a new one, in which the earlier turns are only context.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from ft_models.text.rendered import Rendered, Span
from ft_models.text.template import ChatError
from ft_models.text.turns import Chat, Turn, Turns, is_answer
from ft_models.text.vocabulary import Vocabulary

# Up to here every turn's prompt is rendered whole. That takes time quadratic in the number of messages.
_SHORT_CONVERSATION = 24
# A few seconds' work.
_MOST_MESSAGES_IN_PROMPTS = 60_000
_MOST_CHARACTERS_IN_PROMPTS = 50_000_000
_NO_PROMPT = (
    "the assistant speaks before any user, and the chat template has no prompt for that. The model can never "
    "be asked for that turn, so it is only context."
)


@dataclass
class _Example:
    text: str = ""
    targets: list[Span] = field(default_factory=list)
    prompt_length: int = 0

    def train_on(self, start: int, end: int) -> None:
        if self.targets and self.targets[-1][1] == start:
            start = self.targets.pop()[0]
        if start < end:
            self.targets.append((start, end))


def render_examples(turns: Turns, vocabulary: Vocabulary, chat: Chat, *, train_on_input: bool) -> Rendered:
    """Raises ChatError."""
    is_trained = {
        index: message.plain.get("weight", 1) != 0
        for index, message in enumerate(chat.messages)
        if is_answer(message.plain)
    }
    indices = [index for index in is_trained if is_trained[index] or train_on_input]
    whole, examples, previous = turns.text(chat), [_Example()], 0
    notes: dict[str, None] = {}
    while len(indices) > 1 and is_trained[indices[0]] and _has_no_prompt(turns, chat, indices[0]):
        del indices[0]
        notes[_NO_PROMPT] = None
    for index, turn in zip(indices, _turns(turns, chat, indices, whole), strict=True):
        example, seen = examples[-1], len(examples[-1].text)
        if seen and not _goes_on(example, turn.prompt, vocabulary):
            examples.append(example := _Example())
            if train_on_input:
                seen = turns.end_of_answer(chat._replace(messages=chat.messages[:index]), previous)
        example.text, previous = turn.prompt + turn.completion, index
        if train_on_input:
            example.train_on(seen, len(turn.prompt))
        if is_trained[index]:
            example.train_on(len(turn.prompt), len(example.text))
            notes |= dict.fromkeys(turn.notes)
        example.prompt_length = len(turn.prompt) if is_trained[index] else 0

    # With what the template writes after the last turn, the ids are those of its own rendering.
    if whole.startswith(examples[-1].text):
        if train_on_input:
            examples[-1].train_on(len(examples[-1].text), len(whole))
        examples[-1].text = whole
    *earlier, last = (
        Rendered(each.text, each.targets, prompt_length=each.prompt_length)
        for each in [each for each in examples if each.targets] or examples
    )
    return last._replace(notes=tuple(notes), earlier=tuple(earlier))


def _has_no_prompt(turns: Turns, chat: Chat, index: int) -> bool:
    """Some templates refuse a conversation until it has a question."""
    if any(message.plain["role"] == "user" for message in chat.messages[:index]):
        return False
    try:
        turns.text(chat._replace(messages=chat.messages[: index + 1]))
    except ChatError:
        return True
    return False


def _goes_on(example: _Example, prompt: str, vocabulary: Vocabulary) -> bool:
    """As history, an answer may merge with its prompt's last token, which it could not when it was generated."""
    return prompt.startswith(example.text) and vocabulary.is_boundary(example.text, example.prompt_length)


def _turns(turns: Turns, chat: Chat, indices: Sequence[int], whole: str) -> Iterator[Turn]:
    """The turn of each of these messages. `whole` is the template's text for the conversation."""
    first = previous = Turn("", "")
    messages = characters = 0
    for number, index in enumerate(indices):
        turn, first_new = None, indices[number - 1] + 1 if number else 0
        if number > 1 and _SHORT_CONVERSATION < index < indices[-1]:
            turn = _appended(turns, chat, range(first_new - 1, index + 1), indices[0], first, previous, whole)
        if turn is None:
            turn = turns.last_turn(chat._replace(messages=chat.messages[: index + 1]), first_new)
            messages, characters = messages + index, characters + len(turn.prompt)
        if messages > _MOST_MESSAGES_IN_PROMPTS or characters > _MOST_CHARACTERS_IN_PROMPTS:
            raise ChatError(
                "the chat template rewrites earlier turns, so each turn needs its own copy of them, and "
                f"these pass the limit of {_MOST_MESSAGES_IN_PROMPTS:,} messages or "
                f"{_MOST_CHARACTERS_IN_PROMPTS:,} characters. Split the conversation."
            )
        first, previous = first if number else turn, turn
        yield turn


def _appended(
    turns: Turns, chat: Chat, recent: range, first_index: int, first: Turn, previous: Turn, whole: str
) -> Turn | None:
    """The next turn in constant time, or None unless the template merely appends it.

    It is rendered with the middle of the conversation left out, and must agree with the whole text.
    """
    messages = [*chat.messages[:first_index], *chat.messages[recent.start : recent.stop]]
    with suppress(ChatError):
        short = turns.last_turn(chat._replace(messages=messages), first_index + 1)
        if short.prompt.startswith(opening := first.prompt + previous.completion):
            prompt = previous.prompt + previous.completion + short.prompt[len(opening) :]
            if whole.startswith(prompt + short.completion):
                return short._replace(prompt=prompt)
    return None
