"""How a chat template writes a model's reasoning, and how it switches that off. Both are learnt by probing."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ft_models.text.marks import MARK, REASONING, mark
from ft_models.text.probe import Habits
from ft_models.text.template import ChatError, ChatTemplate, Kwargs, Message

REASONING_KEYS = (REASONING, "reasoning", "thinking", "thought")
_ABOUT_THINKING = re.compile("think|reason", re.IGNORECASE)
_TAG = re.compile(r"</?(?:\w+:)?(?:think|thinking|thought)>|\[/?THINK\]")
_MID_SENTENCE = re.compile(r"[ `'\"(]")
_QUESTION, _THOUGHT, _ANSWER = map(mark, range(3))


class Tags(NamedTuple):
    """What stands around a thought, with its white space."""

    opening: str
    closing: str

    @property
    def open(self) -> str:
        return self.opening.strip()

    @property
    def close(self) -> str:
        return self.closing.strip()


# What data sets use, and what a model is taught whose template knows no reasoning.
_USUAL = Tags("<think>\n", "\n</think>\n\n")
# Gemma 4's are the one pair in which the closing tag does not spell the opening one.
_CHANNEL = Tags("<|channel>thought\n", "\n<channel|>")


class Prefill(NamedTuple):
    """The start of a thought, or an empty one, that a prompt ends with."""

    text: str = ""
    closes: bool = False

    @property
    def opens(self) -> bool:
        return bool(self.text) and not self.closes


class _Switch(NamedTuple):
    name: str
    on: Any
    off: Any
    is_on_by_default: bool


class Thinking:
    def __init__(self, template: ChatTemplate, habits: Habits) -> None:
        self._template, self._dialect = template, habits.dialect
        own_tags = _tags_in(template.source)
        self.tags = own_tags or _USUAL
        self.has_tags = own_tags is not None
        """Whether a thought can be written before any answer. In other formats it is a message of its own."""
        self._switches = self._find_switches()
        self.key: str | None = None
        """Where the template looks for a message's reasoning, if it does."""
        self._before_answer = self._after_answer = ""
        self._learn_layout(habits.terminator)
        self.is_known = bool(own_tags or self.key)
        """False for a template that knows no reasoning."""

    @property
    def switch(self) -> str | None:
        """The variable that turns thinking on and off."""
        return self._switches[0].name if self._switches else None

    def kwargs_for(self, thinks: bool, given: Kwargs) -> Kwargs:
        """What to add to the `given` kwargs for a row with reasoning, or for one without."""
        if not self._switches or any(switch.name in given for switch in self._switches):
            return {}
        name, on, off, is_on_by_default = self._switches[0]
        if thinks == is_on_by_default:
            return {}
        # To set the depth of thought is to ask for thinking.
        depth = {key: value for key, value in given.items() if _ABOUT_THINKING.search(key)}
        if not thinks and depth and self._prompt(depth) != self._prompt({}):
            return {}
        return {name: on if thinks else off}

    def check(self, kwargs: Kwargs) -> None:
        """Raises ChatError for a switch that is set to a text such as "false", which counts as true."""
        for name, on, _, _ in self._switches:
            if isinstance(on, bool) and not isinstance(kwargs.get(name, on), bool):
                raise ChatError(f"{name} is {kwargs[name]!r:.60}. Write true or false, without quotes.")

    def is_off(self, kwargs: Kwargs) -> bool:
        for name, _, off, _ in self._switches:
            if name in kwargs:
                return kwargs[name] == off
        return bool(self._switches) and not self._switches[0].is_on_by_default

    def prefill(self, prompt: str) -> Prefill:
        rest = prompt.rstrip()
        closes = rest.endswith(self.tags.close)
        if closes:
            rest = rest.removesuffix(self.tags.close)
        if rest.rstrip().endswith(self.tags.open):
            rest = rest.rstrip().removesuffix(self.tags.open)
        elif not closes:
            return Prefill()
        return Prefill(prompt[len(rest) :], closes)

    def thought(self, reasoning: str, prefill: Prefill) -> str:
        """What the model writes between the prompt and its answer."""
        if prefill.closes or not (reasoning or prefill.opens):
            return ""
        opening = self.tags.opening
        rest = opening.removeprefix(prefill.text) if opening.startswith(prefill.text) else ""
        return rest + reasoning + self.tags.closing

    def without_empty_thought(self, turn: str) -> str:
        rest = turn.lstrip().removeprefix(self.tags.open).lstrip()
        return self._after_close(rest[len(self.tags.close) :]) if rest.startswith(self.tags.close) else turn

    def separate(self, message: Message) -> Message:
        """The message with its reasoning under `REASONING` alone, wherever it stood. Raises ChatError."""
        texts = [message.get(key) or "" for key in REASONING_KEYS]
        reasoning = next((text for text in texts if text.strip()), "")
        plain = {key: value for key, value in message.items() if key not in REASONING_KEYS}
        # To a template that knows no reasoning, tags in an answer are words like any other.
        for tags in dict.fromkeys((self.tags, _USUAL)) if self.is_known or reasoning else ():
            reasoning = _without_tags(reasoning, tags)
            inline, plain["content"] = self._split(plain["content"], tags, is_whole=bool(reasoning))
            if inline and reasoning and inline != reasoning.strip():
                raise ChatError("an answer has one reasoning inline and another beside it. Keep one of them.")
            reasoning = reasoning or inline
        return {**plain, REASONING: reasoning} if reasoning else plain

    def _split(self, content: str, tags: Tags, *, is_whole: bool) -> tuple[str, str]:
        """A thought and the answer after it. With `is_whole`, only an opening tag can start a thought."""
        opened = content.lstrip().startswith(tags.open)
        thought, closed, answer = content.lstrip().removeprefix(tags.open).partition(tags.close)
        if opened and not closed:
            raise ChatError(
                f"an answer opens a thought with {tags.open} and never closes it. Add {tags.close} "
                "and the answer, or remove the row."
            )
        if not opened and (is_whole or not closed):
            return "", content
        if not opened and (
            tags.open in thought or (_MID_SENTENCE.fullmatch(thought[-1:]) and answer[:1] != "\n")
        ):
            if self.has_tags and tags == self.tags:
                raise ChatError(
                    f"an answer has {tags.close} in the middle of its text, where it would end a thought. If "
                    f"it does end one, start the answer with {tags.open}. Otherwise remove the tag."
                )
            return "", content
        return thought.strip(), answer.lstrip("\n")

    def translate(self, messages: Sequence[Message]) -> Sequence[Message]:
        if self.key in (None, REASONING):
            return messages
        return [{self.key if k == REASONING else k: v for k, v in each.items()} for each in messages]

    def read_reply(self, prompt: str, reply: str) -> Message:
        reply = reply.removesuffix(self._after_answer)
        prefill, text = self.prefill(prompt), reply.lstrip()
        if prefill.closes or not (prefill.opens or text.startswith(self.tags.open)):
            return {"role": "assistant", "content": reply.removeprefix(self._before_answer)}
        text, close = text.removeprefix(self.tags.open), self.tags.close
        # Where a thought is a message of its own, the header of a tool call may follow in place of an answer's.
        if close not in text and (first_token := re.match("<[^<>]+>", close)):
            close = first_token[0]
        reasoning, _, answer = text.partition(close)
        message = {"role": "assistant", "content": self._after_close(answer)}
        return message | ({REASONING: reasoning.strip()} if reasoning.strip() else {})

    def _after_close(self, text: str) -> str:
        return text.removeprefix(self.tags.closing[len(self.tags.closing.rstrip()) :])

    def _render(self, answer: Sequence[Message], kwargs: Kwargs) -> str:
        messages = self._dialect.translate([{"role": "user", "content": _QUESTION}, *answer])
        with suppress(ChatError):
            return self._template.render(messages, (), kwargs, prompt=not answer)
        return ""

    def _prompt(self, kwargs: Kwargs) -> str:
        return self._render([], kwargs)

    def _find_switches(self) -> list[_Switch]:
        """Variables named for thinking that change the prompt of a first question. The usual one comes first."""
        # Some templates print any effort that they are given, so "none" counts only where they name it.
        values = [
            (True, False),
            *([("high", "none")] if re.search("[\"']none[\"']", self._template.source) else []),
        ]
        names = filter(_ABOUT_THINKING.search, self._template.variables)
        switches = []
        for name in sorted(names, key=lambda name: (name != "enable_thinking", name)):
            for on, off in values:
                with_on, with_off = self._prompt({name: on}), self._prompt({name: off})
                is_printed = with_on.replace("True", "False") == with_off
                if with_on and with_off and with_on != with_off and not is_printed:
                    if self.prefill(with_on).closes:
                        on, off, with_off = off, on, with_on
                    switches.append(_Switch(name, on, off, self._prompt({}) != with_off))
                    break
        return switches

    def _learn_layout(self, terminator: str) -> None:
        kwargs = self.kwargs_for(True, {})
        prompt = self._prompt(kwargs)
        prefill = self.prefill(prompt)
        header = prompt.removesuffix(prefill.text)
        answer = {"role": "assistant", "content": _ANSWER}

        def turn(message: Message) -> str:
            text = self._render([message], kwargs)
            return text[len(header) :] if header and text.startswith(header) else ""

        before, _, after = turn(answer).partition(_ANSWER)
        self._before_answer = self.without_empty_thought(before)
        self._after_answer = after.partition(terminator)[0] if terminator else ""
        for key in REASONING_KEYS:
            text = turn({**answer, key: _THOUGHT})
            if MARK.findall(text) == [_THOUGHT, _ANSWER]:
                opening, closing, _ = MARK.split(text)
                self.key = key
                if opening.strip() and closing.strip():
                    self.tags = Tags(opening, closing)
                return
        if prefill.text == self.tags.open:
            self.tags = Tags(self.tags.open, self.tags.close)


def _without_tags(reasoning: str, tags: Tags) -> str:
    bare = reasoning.strip().removeprefix(tags.open).removesuffix(tags.close)
    if tags.close in bare:
        raise ChatError(
            f"an answer's reasoning has {tags.close} inside it, which would end it early. Remove the tag."
        )
    return reasoning if bare == reasoning.strip() else bare.strip()


def _tags_in(source: str) -> Tags | None:
    if _CHANNEL.close in source:
        return _CHANNEL
    if (found := _TAG.search(source)) is None:
        return None
    opening = found[0].replace("/", "")
    return Tags(f"{opening}\n", f"\n{opening[0]}/{opening[1:]}\n\n")
