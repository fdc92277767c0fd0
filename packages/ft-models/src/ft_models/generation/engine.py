"""Continuing a prompt, a token at a time."""

import contextlib
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ft_models.api import Caching, Head, HeadLoss
from ft_models.generation.sampler import make_sampler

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
    if images and config.image_tokens is None:
        raise ValueError("This model takes no images.")
    choose = make_sampler(temperature, top_k, top_p, seed)
    count = min(max_new_tokens, context + 1 - len(prompt))
    place = torch.device(device or next(model.parameters()).device)
    if isinstance(model, Caching):
        predict = _cached(model, len(prompt) + count - 1, place)
    else:
        predict = _uncached(model, images, place)
    return _tokens(model, prompt, count, frozenset(stop_ids), lambda ids: choose(predict(ids)))


def _tokens(
    model: nn.Module, ids: list[int], count: int, stop_ids: frozenset[int], step: Callable[[list[int]], int]
) -> Iterator[int]:
    training = [module for module in model.modules() if module.training]
    # Inference mode is faster, but tensors made in it cannot be used in training. A caching model keeps none
    # outside its cache. Other models may, and so may the hooks that shard and stream weights.
    keeps_nothing = isinstance(model, Caching) and not any(m._forward_pre_hooks for m in model.modules())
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
        for module in training:  # Bypasses nn.Module's __setattr__, which would take milliseconds a token.
            vars(module)["training"] = False
        try:
            yield
        finally:
            for module in training:
                vars(module)["training"] = True


def _cached(model: Any, capacity: int, device: torch.device) -> Callable[[list[int]], Tensor]:
    cache = model.new_cache(capacity)

    def predict(ids: list[int]) -> Tensor:
        nonlocal cache
        if not model.angles_agree(cache.length, len(ids)):
            cache = model.new_cache(capacity)
        return model(torch.tensor(ids[cache.length :], device=device), loss_fn=_last_logits, cache=cache)

    return predict


def _uncached(model: nn.Module, images: Sequence[Any], device: torch.device) -> Callable[[list[int]], Tensor]:
    extra = {"images": [tuple(images)]} if images else {}
    return lambda ids: model(torch.tensor(ids, device=device), [len(ids)], _last_logits, **extra)


@HeadLoss
def _last_logits(hidden: Tensor, head: Head) -> Tensor:
    """Passed to the model as its `loss_fn`, so that only the last token gets logits."""
    weight, tile_rows = head.weight, None
    if weight is not None and weight.dtype != hidden.dtype:
        tile_rows = max(1, _TILE_ELEMENTS // weight.shape[1])
    return head.logits(hidden[-1:], torch.float32, tile_rows)[0]
