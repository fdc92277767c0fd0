"""Generating an answer to each question, and comparing it with the reference."""

import logging
import re
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

import ft_models
from ft_recipes.data import Example
from ft_recipes.data.messages import Message
from ft_recipes.errors import InputError
from ft_recipes.inference.answers import Question, question_of
from ft_recipes.inference.decoding import decode_after
from ft_recipes.inference.replies import THOUGHT_TOKENS, read_reply
from ft_recipes.inference.sampling import engine_errors

logger = logging.getLogger(__name__)

_NEEDS = "It needs prompts with answers, within max_seq_len."


class ExactMatch:
    """Checks the references when it is made, before any weights load. Raises InputError."""

    def __init__(
        self,
        tokenizer: ft_models.Tokenizer,
        examples: Sequence[Example],
        pattern: str | None,
        max_new_tokens: int | None,
    ) -> None:
        self._tokenizer, self._pattern, self._max_new_tokens = tokenizer, pattern, max_new_tokens
        found = filter(None, map(question_of, examples))
        self._questions = [question for question in found if question.answer[-1] in tokenizer.stop_ids]
        if not self._questions:
            raise InputError(f"exact_match finds no answer to compare with. {_NEEDS}")
        if left_out := len(examples) - len(self._questions):
            logger.warning("exact_match leaves out %d of %d rows. %s", left_out, len(examples), _NEEDS)
        for prompt, answer, _ in self._questions:
            text, message = self._read(prompt, answer)
            if self._essence(message) is None:
                raise InputError(
                    f"answer_pattern finds nothing in the answer {_shown(text, message)[-200:]!r}. "
                    "Widen the pattern."
                )

    def score(self, model: nn.Module, progress: Callable[[int], None]) -> dict[str, Any]:
        answers = []
        stops = self._tokenizer.stop_ids
        requests = (
            ft_models.Request(each.prompt, self._room(each), stops, images=each.images)
            for each in self._questions
        )
        with engine_errors():
            for question, generation in zip(
                self._questions, ft_models.Engine(model).run(requests), strict=True
            ):
                answers.append(self._answered(question, generation))
                progress(len(answers))
        if cut := sum(answer["cut"] for answer in answers):
            logger.warning(
                "%d of %d replies were cut, and count as wrong; see max_new_tokens.", cut, len(answers)
            )
        return {"exact_match": sum(answer["match"] for answer in answers) / len(answers), "answers": answers}

    def _answered(self, question: Question, generation: ft_models.Generation) -> dict[str, Any]:
        (prompt, answer, _), tokens, cut = question, generation.ids, generation.finish_reason == "length"
        (text, given), (right_text, right) = self._read(prompt, tokens), self._read(prompt, answer)
        # A thought that is never closed leaves no answer, which must not pass for an empty one.
        is_blank = not (given["content"].strip() or "tool_calls" in given)
        same = (
            text.strip() == right_text.strip() if is_blank else self._essence(given) == self._essence(right)
        )
        return {
            "generated": _shown(text, given),
            "reasoning": given.get("reasoning_content"),
            "reference": _shown(right_text, right),
            "cut": cut,
            "match": same and not cut,
        }

    def _room(self, question: Question) -> int:
        thinks = self._tokenizer.thinks(self._tokenizer.decode(question.prompt))
        # Without a pattern, an answer much longer than the right one cannot match.
        usual = 2 * len(question.answer) + (256 if self._pattern else 8) + THOUGHT_TOKENS * thinks
        return self._max_new_tokens or usual

    def _read(self, prompt: list[int], ids: list[int]) -> tuple[str, Message]:
        text = decode_after(self._tokenizer, ids, prompt)
        return text, read_reply(self._tokenizer, self._tokenizer.decode(prompt), text)

    def _essence(self, message: Message) -> tuple[str, list[Message]] | None:
        """What is compared: the whole answer with its tool calls, or the pattern's last match."""
        if self._pattern is None:
            return message["content"].strip(), message.get("tool_calls", [])
        found = re.findall(self._pattern, message["content"])
        return (found[-1].strip(), []) if found else None


def _shown(text: str, message: Message) -> str:
    return text if "tool_calls" in message else str(message["content"])
