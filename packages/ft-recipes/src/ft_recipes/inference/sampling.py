"""Drawing several answers to each prompt from a model, as ids that it can be trained on."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

import ft_models
from ft_recipes.data.messages import Message
from ft_recipes.errors import InputError, RunError
from ft_recipes.inference.answers import Question
from ft_recipes.inference.decoding import decode_after

Prompt = str | Sequence[Message] | Mapping[str, Any]
"""A user's text, a list of messages, or a row as in a data file."""


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int | None = None
    """The default has room for an answer and, if the model may think, for its thought."""
    temperature: float = 0
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None


@dataclass(frozen=True)
class Sample:
    """One answer. A `Trainer` takes it as a row, whose targets are its `ids`."""

    text: str
    ids: list[int] = field(repr=False)
    """With the token that ended the answer, so that training on them teaches when to stop."""
    prompt_ids: list[int] = field(repr=False)
    images: tuple[Path, ...] = field(repr=False)
    cut: bool
    """Whether it met max_new_tokens or the end of the context, and no stop token."""


def draw(
    model: nn.Module,
    tokenizer: ft_models.Tokenizer,
    questions: Sequence[Question],
    n: int,
    sampling: Sampling,
    entropy: Sequence[int],
    device: torch.device,
) -> list[list[Sample]]:
    """`n` answers to each question. Each has a seed of its own, which follows from `entropy` and its place."""
    if n < 1:
        raise InputError(f"n is the number of answers to each prompt, and must be at least 1, not {n}.")

    def answer(question: Question, place: tuple[int, int]) -> Sample:
        seed = int(np.random.SeedSequence(entropy, spawn_key=place).generate_state(1)[0])
        options, ids = asdict(replace(sampling, seed=seed)), []
        for token in ft_models.generate(
            model, question.prompt, images=question.images, device=device, **options
        ):
            ids.append(token)
            if token in tokenizer.stop_ids:
                break
        text = decode_after(tokenizer, ids, question.prompt)
        return Sample(
            text, ids, question.prompt, question.images, cut=not set(ids[-1:]) & set(tokenizer.stop_ids)
        )

    try:
        return [
            [answer(each, (index, number)) for number in range(n)] for index, each in enumerate(questions)
        ]
    except ValueError as error:
        raise InputError(str(error)) from None
    except FloatingPointError as error:
        raise RunError(str(error)) from None
