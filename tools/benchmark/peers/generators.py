"""Greedy generation of a fixed number of tokens for each prompt, by ft and by transformers."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import ft_models
from ft_recipes.build.dtypes import DTYPES
from ft_recipes.inference import Speaker
from ft_recipes.results.result import find_result

Generate = Callable[[list[list[int]], int], list[list[int]]]
"""From prompts and a number of tokens to the answers. None stops early, so all candidates do equal work."""


def with_ft(result: Path, dtype: str, device: str = "cpu") -> Generate:
    """The engine as the commands run it, the decoding to text included."""
    engine = Speaker(find_result(result), device=device, compute_dtype=dtype).engine
    return lambda prompts, tokens: [
        each.ids for each in engine().run(ft_models.Request(prompt, tokens) for prompt in prompts)
    ]


def with_transformers(
    folder: Path, dtype: str, batch_size: int, adapter: Path | None = None, device: str = "cpu"
) -> Generate:
    """Prompts of similar length share a batch, which is padded on the left."""
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=DTYPES[dtype]).to(device)
    model.generation_config.eos_token_id = None
    if adapter:
        model = PeftModel.from_pretrained(model, adapter)

    def generate(prompts: list[list[int]], tokens: int) -> list[list[int]]:
        order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
        answers: dict[int, list[int]] = {}
        for start in range(0, len(order), batch_size):
            batch = order[start : start + batch_size]
            width = len(prompts[batch[-1]])
            ids = torch.tensor(
                [[-1] * (width - len(prompts[index])) + prompts[index] for index in batch], device=device
            )
            options = {"max_new_tokens": tokens, "do_sample": False, "pad_token_id": 0}
            output = model.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long(), **options)
            answers |= dict(zip(batch, output[:, width:].tolist(), strict=True))
        return [answers[index] for index in range(len(prompts))]

    return generate
