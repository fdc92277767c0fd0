"""One assistant turn: the prompt that the model gets for it, and what the model should write there.

The prompt is always the template's own. The completion is what the template adds for the turn when that is
the last one. Where this does not continue the prompt, or lacks the reasoning, the thought is written here.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ft_models.text.marks import (
    MARK,
    REASONING,
    Marked,
    Marker,
    left_out,
    mark,
    marked_position,
    missing,
    unmark,
)
from ft_models.text.probe import probe
from ft_models.text.rendered import TEXT_TERMINATOR
from ft_models.text.template import ChatError, ChatTemplate, Kwargs, Message
from ft_models.text.thinking import Thinking
from ft_models.text.vocabulary import Vocabulary, any_of

_UNTERMINATED = (
    "the chat template does not end a turn with a token, so one was added: "
    "without it the model would not learn to stop."
)
_NEW_TAGS = (
    "the chat template has no place for reasoning, so it is trained between <think> and </think>, before the "
    "answer. To train on answers alone, leave it out of the rows or list its column in ignore_columns."
)
_SPARE_MARKS = 10**9
_ANY_QUESTION = Marked({"role": "user", "content": "?"}, {"role": "user", "content": "?"}, [])


class Chat(NamedTuple):
    """A conversation, ready to be rendered in part or whole."""

    messages: list[Marked]
    tools: Marked
    kwargs: Kwargs


class Turn(NamedTuple):
    prompt: str
    completion: str
    notes: tuple[str, ...] = ()


class Turns:
    """Every method raises ChatError where the template refuses the conversation, or leaves out part of it."""

    def __init__(self, template: ChatTemplate, vocabulary: Vocabulary, stop_tokens: Sequence[str]) -> None:
        self.template, self._vocabulary, self._stop_tokens = template, vocabulary, stop_tokens
        self._habits = probe(template, vocabulary, stop_tokens)
        self.thinking = Thinking(template, self._habits)
        self.terminators = list(dict.fromkeys(filter(None, [self._habits.terminator, *stop_tokens])))
        self._terminator = any_of(self.terminators)

    def prepare(self, messages: Sequence[Message], tools: Sequence[Message], kwargs: Kwargs) -> Chat:
        if self._habits.loses_arguments and any(message.get("tool_calls") for message in messages):
            raise left_out("the arguments of tool calls")
        self.thinking.check(kwargs)
        marker = Marker(self._terminator)
        # A template with no key for reasoning gets an earlier turn as it was written, tags included.
        separates = self.thinking.key is not None
        return Chat(
            [
                marker.message(
                    self.thinking.separate(each) if separates and is_answer(each) else each, number
                )
                for number, each in enumerate(messages, 1)
            ],
            marker.tools(tools),
            kwargs,
        )

    def text(self, chat: Chat, *, prompt: bool = False, marked: bool = False) -> str:
        messages = [each.marked if marked else each.plain for each in chat.messages]
        translated = self._habits.dialect.translate(self.thinking.translate(messages))
        tools = chat.tools.marked if marked else chat.tools.plain
        return self.template.render(translated, tools, chat.kwargs, prompt=prompt)

    def prompt(self, chat: Chat) -> str:
        self._check_shown(chat, 0, self.text(chat, prompt=True, marked=True))
        return self.text(chat, prompt=True)

    def last_turn(self, chat: Chat, first_new: int) -> Turn:
        """The messages from `first_new` on are in no earlier turn's prompt, so this one must show them."""
        *earlier, answer = chat.messages
        if (separated := self.thinking.separate(answer.plain)) != answer.plain:
            answer = Marker(self._terminator, first=_SPARE_MARKS + 1).message(separated, len(chat.messages))
        history, chat = chat._replace(messages=earlier), chat._replace(messages=[*earlier, answer])
        whole = self._marked_text(chat)
        prompt = self.text(history, prompt=True) if earlier else _before_answer(whole, answer)
        shown = whole if unmark(whole).startswith(prompt) else self.text(history, prompt=True, marked=True)
        self._check_shown(history, first_new, shown)
        reasons = REASONING in answer.plain
        if reasons and not self.may_reason(prompt, chat.kwargs):
            raise ChatError(
                "an answer has reasoning, and chat_template_kwargs or the template itself switches thinking "
                "off, so the model could not write it. Remove that setting, or the reasoning."
            )

        written = self._continuation(whole, prompt, answer) or self._rewritten(chat, prompt)
        notes = [_NEW_TAGS] if reasons and not self.thinking.is_known else []
        completion = self._terminated(written, answer.plain, notes)
        _check_not_cut(answer.plain["content"], completion, self.thinking.tags.close)
        return Turn(prompt, completion, tuple(notes))

    def may_reason(self, prompt: str, kwargs: Kwargs) -> bool:
        prefill = self.thinking.prefill(prompt)
        return prefill.opens or not (prefill.closes or self.thinking.is_off(kwargs))

    def end_of_answer(self, chat: Chat, index: int) -> int:
        """Where message `index` ends in the conversation's prompt."""
        text = self.text(chat, prompt=True, marked=True)
        marks = {part.mark for message in chat.messages[: index + 1] for part in message.parts}
        end = max((found.end() for found in MARK.finditer(text) if found[0] in marks), default=0)
        following = MARK.search(text, end)
        terminator = self._terminator.search(text, end, following.start() if following else len(text))
        return len(unmark(text[: terminator.end() if terminator else end]))

    def _marked_text(self, chat: Chat) -> str:
        text = self.text(chat, marked=True)
        if unmark(text) != self.text(chat):
            raise _cannot_tell("it changes this conversation's text in a way that cannot be followed")
        return text

    def _check_shown(self, chat: Chat, first: int, text: str) -> None:
        """Reasoning may be dropped from a prompt. Nothing else that the model has not yet seen may."""
        if lost := missing(chat.tools.parts, text):
            raise left_out(lost[0].description)
        absent = set(missing((part for each in chat.messages[first:] for part in each.parts), text))
        for index, message in enumerate(chat.messages[first:], first) if absent else ():
            lost = [part for part in message.parts if part in absent and not part.is_reasoning]
            # To some templates, words beside a call are reasoning, which they drop once the model has answered.
            if lost and is_answer(message.plain):
                lost = missing(
                    lost, self.text(chat._replace(messages=chat.messages[: index + 1]), marked=True)
                )
            if lost:
                raise left_out(lost[0].description)

    def _continuation(self, marked_text: str, prompt: str, answer: Marked) -> str | None:
        """What the template writes after the prompt, if that is all that the model should."""
        if not unmark(marked_text).startswith(prompt):
            return None
        written = marked_text[marked_position(marked_text, len(prompt)) :]
        stays_open = self.thinking.prefill(prompt).opens and self.thinking.tags.close not in written
        return None if stays_open or missing(answer.parts, written) else written

    def _rewritten(self, chat: Chat, prompt: str) -> str:
        """The last message as it must follow `prompt`, which the template's text for it does not do."""
        *earlier, answer = chat.messages
        prefill = self.thinking.prefill(prompt)
        # The template may have rewritten the turns before. After a single question there is less to rewrite.
        question = self.text(chat._replace(messages=[_ANY_QUESTION]), prompt=True)
        if self.thinking.prefill(question) == prefill:
            text = self._marked_text(chat._replace(messages=[_ANY_QUESTION, answer]))
            if written := self._continuation(text, question, answer):
                return written

        reasoning = answer.plain.get(REASONING, "").strip()
        plain, marked = ({k: v for k, v in each.items() if k != REASONING} for each in answer[:2])
        bare = Marked(plain, marked, [part for part in answer.parts if not part.is_reasoning])
        for before, its_prompt in ((earlier, prompt), ([_ANY_QUESTION], question)):
            header = its_prompt.removesuffix(self.thinking.prefill(its_prompt).text)
            text = self._marked_text(chat._replace(messages=[*before, bare]))
            if lost := missing(bare.parts, text):
                raise left_out(lost[0].description)
            if unmark(text).startswith(header):
                break
        else:
            header = _before_answer(text, bare)
        if reasoning and self.thinking.key and not self.thinking.has_tags:
            raise left_out(f"the reasoning of message {len(chat.messages)}")
        rest = self.thinking.without_empty_thought(text[marked_position(text, len(header)) :])
        # With a mark, a terminator inside the thought is not taken for the turn's end.
        return self.thinking.thought(reasoning, prefill) + mark(_SPARE_MARKS) + rest

    def _terminated(self, written: str, answer: Message, notes: list[str]) -> str:
        """The marked text of a turn, without marks, up to and with the token that ends it."""
        after_own = max((found.end() for found in MARK.finditer(written)), default=0)
        if found := self._terminator.search(written, after_own):
            completion = unmark(written[: found.end()])
            if not self._vocabulary.ends_with_token(completion, len(completion), found[0]):
                notes.append(TEXT_TERMINATOR)
            return completion
        if follower := self._habits.after_call if answer.get("tool_calls") else self._habits.after_answer:
            return unmark(written) + follower
        notes.append(_UNTERMINATED)
        return unmark(written).rstrip() + self.terminators[0]


class RawTurns(Turns):
    """For `chat_template: none`. Texts follow each other as they are, and an answer ends in a stop token."""

    def prepare(self, messages: Sequence[Message], tools: Sequence[Message], kwargs: Kwargs) -> Chat:
        if tools or any(each.get("tool_calls") or each.get(REASONING) for each in messages):
            raise ChatError(
                "chat_template is none, which has no place for tools or for reasoning beside an answer. "
                "Write them into the texts, or use a template."
            )
        return Chat([Marked(each, each, []) for each in messages], Marked((), (), []), kwargs)

    def text(self, chat: Chat, *, prompt: bool = False, marked: bool = False) -> str:
        return "".join(self._written(each.plain) for each in chat.messages)

    def last_turn(self, chat: Chat, first_new: int) -> Turn:
        prompt = self.text(chat._replace(messages=chat.messages[:-1]))
        return Turn(prompt, self._written(chat.messages[-1].plain).rstrip())

    def _written(self, message: Message) -> str:
        is_open = is_answer(message) and not message["content"].rstrip().endswith(tuple(self._stop_tokens))
        return message["content"] + (self._stop_tokens[0] if is_open else "")


def is_answer(message: Message) -> bool:
    return message["role"] == "assistant"


def _before_answer(marked_text: str, answer: Marked) -> str:
    """For where no prompt shows the start of a turn: all that comes before the answer's words."""
    content = answer.marked["content"].strip()
    if len(answer.parts) != 1 or not content or content not in marked_text:
        raise _cannot_tell("no prompt leads up to an assistant turn that is not plain text")
    return unmark(marked_text[: marked_text.index(content)])


def _check_not_cut(content: str, completion: str, closing_tag: str) -> None:
    """Templates cut an answer at a closing tag, and the mark at its end does not show that."""
    start = content.partition(closing_tag)[0].strip()
    if closing_tag in content and not all(line.strip() in completion for line in start.splitlines()):
        raise left_out(f"what an answer says before {closing_tag}")


def _cannot_tell(reason: str) -> ChatError:
    return ChatError(
        f"the assistant's turns cannot be found in the output of the model's chat template: {reason}. "
        "Change the conversation, or choose another template with chat_template."
    )
