"""Continuing a prompt, a token at a time."""

import contextlib
import math
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ft_models.cache import Cache
from ft_models.llama import CausalLM

# A head that is stored in another dtype is converted this many elements at a time.
_TILE_ELEMENTS = 2**21


def generate(
    model: nn.Module,
    prompt_ids: Sequence[int],
    *,
    max_new_tokens: int,
    stop_ids: Collection[int] = (),
    temperature: float = 0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    images: Sequence[Any] = (),
    device: torch.device | str | None = None,
) -> Iterator[int]:
    """Yield new tokens until one of `stop_ids`, which is left out, or until the model's context is full.

    At `temperature` 0 each is the likeliest. Otherwise it is drawn from the `top_k` likeliest, and of those
    from the fewest that hold `top_p` of the probability. Drawing leaves torch's own generators alone.
    `images` are a vision model's, for this prompt. Name the `device` if the embeddings are kept elsewhere.
    """
    config: Any = model.config
    prompt, context = [int(token) for token in prompt_ids], config.max_position_embeddings
    if not 0 < len(prompt) <= context:
        raise ValueError(f"The prompt has {len(prompt)} tokens; the model takes from 1 to {context}.")
    if not 0 <= min(prompt) <= max(prompt) < config.vocab_size:
        raise ValueError(f"The prompt has token ids outside the model's vocabulary of {config.vocab_size}.")
    if max_new_tokens < 0:
        raise ValueError(f"max_new_tokens must be at least 0, not {max_new_tokens}.")
    if images and isinstance(model, CausalLM):
        raise ValueError("This model takes no images.")
    choose = _sampler(temperature, top_k, top_p, seed)
    count = min(max_new_tokens, context + 1 - len(prompt))
    place = torch.device(device or next(model.parameters()).device)
    if isinstance(model, CausalLM):
        predict = _cached(model, len(prompt) + count - 1, place)
    else:
        predict = _uncached(model, images, place)
    return _tokens(model, prompt, count, frozenset(stop_ids), lambda ids: choose(predict(ids)))


def _tokens(
    model: nn.Module, ids: list[int], count: int, stop_ids: frozenset[int], step: Callable[[list[int]], int]
) -> Iterator[int]:
    training = [module for module in model.modules() if module.training]
    # Inference mode is faster, but what is made in it cannot be trained with. The native decoder keeps nothing;
    # other code may, and so may the hooks that shard and stream.
    keeps_nothing = isinstance(model, CausalLM) and not any(m._forward_pre_hooks for m in model.modules())
    for _ in range(count):
        # Entered for each token, so that nothing stays changed while the caller has control.
        with torch.inference_mode() if keeps_nothing else torch.no_grad(), _evaluating(training):
            token = step(ids)
        if token in stop_ids:
            return
        ids.append(token)
        yield token


@contextlib.contextmanager
def _evaluating(training: list[nn.Module]) -> Iterator[None]:
    """No dropout, and compiled blocks run as written: new graphs would cost more than they save."""
    with contextlib.ExitStack() as stack:
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for module in training:  # Past nn.Module's __setattr__, which would take milliseconds a token.
            vars(module)["training"] = False
        try:
            yield
        finally:
            for module in training:
                vars(module)["training"] = True


def _cached(model: CausalLM, capacity: int, device: torch.device) -> Callable[[list[int]], Tensor]:
    cache = Cache(model.config, capacity)

    def predict(ids: list[int]) -> Tensor:
        nonlocal cache
        if not model.angles_agree(cache.length, len(ids)):
            cache = Cache(model.config, capacity)
        return model(torch.tensor(ids[cache.length :], device=device), loss_fn=_last_logits, cache=cache)

    return predict


def _uncached(model: nn.Module, images: Sequence[Any], device: torch.device) -> Callable[[list[int]], Tensor]:
    extra = {"images": [tuple(images)]} if images else {}
    return lambda ids: model(torch.tensor(ids, device=device), [len(ids)], _last_logits, **extra)


def _last_logits(
    hidden: Tensor,
    weight: Tensor | None,
    softcap: float | None = None,
    head_rows: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Takes a loss function's place. With no `weight`, `hidden` holds logits already."""
    logits = last = hidden[-1:]
    if weight is not None:
        rows = len(weight) if weight.dtype == last.dtype else max(1, _TILE_ELEMENTS // weight.shape[1])
        logits = torch.cat([F.linear(last, tile.to(last.dtype)) for tile in weight.split(rows)], 1)
    if head_rows is not None:
        logits = logits.index_copy(1, head_rows[0], F.linear(last, head_rows[1]))
    logits = logits[0].float()
    return logits if softcap is None else (logits / softcap).tanh() * softcap


def _sampler(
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
