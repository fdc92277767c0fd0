"""Choosing the next token from its logits."""

import math
from collections.abc import Callable

import torch
from torch import Tensor


def make_sampler(
    temperature: float, top_k: int | None, top_p: float | None, seed: int | None
) -> Callable[[Tensor], int]:
    if not 0 <= temperature < math.inf:
        raise ValueError(f"temperature must be at least 0, not {temperature}.")
    if top_k is not None and top_k < 1:
        raise ValueError(f"top_k must be at least 1, not {top_k}.")
    if top_p is not None and not 0 < top_p <= 1:
        raise ValueError(f"top_p must be above 0 and at most 1, not {top_p}.")
    generator = torch.Generator()
    generator.manual_seed(generator.seed() if seed is None else seed)

    def choose(logits: Tensor) -> int:
        largest, likeliest = logits.max(0)
        if not math.isfinite(largest):
            raise FloatingPointError("The model's logits are not finite. Its weights may have diverged.")
        if temperature == 0:
            return int(likeliest)
        # Double precision, and the largest at zero, so that no small temperature overflows.
        scaled, tokens = (logits - largest).cpu().double() / temperature, torch.arange(len(logits))
        if top_k is not None or top_p is not None:
            scaled, tokens = scaled.topk(min(top_k or len(scaled), len(scaled)))
        chances = scaled.softmax(0)
        if top_p is not None:
            chances = chances[: int((chances.cumsum(0) < top_p).sum()) + 1]
        return int(tokens[torch.multinomial(chances, 1, generator=generator)])

    return choose
