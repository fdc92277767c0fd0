"""The results that a server holds, each with an engine of its own."""

import collections
import logging
from collections.abc import Mapping
from typing import NamedTuple

import ft_models
from ft_recipes.build.mechanics import choose_device
from ft_recipes.inference import Speaker
from ft_recipes.results import Result
from ft_recipes.results.loading import adapted_architecture, load_result
from ft_recipes.results.shared_weights import SharedWeights

logger = logging.getLogger(__name__)

_CACHE_BYTES = 2**31


class Served(NamedTuple):
    speaker: Speaker
    """For prompts only. It never loads weights."""
    engine: ft_models.Engine


def load_models(
    results: Mapping[str, Result], device: str, dtype: str, compute_dtype: str
) -> dict[str, Served]:
    """Every result is checked before any weights load. Raises InputError and ModelError."""
    speakers = {name: Speaker(result, device=device) for name, result in results.items()}
    for name, result in results.items():
        adapted_architecture(result)
        if not result.chats:
            logger.warning("%s has no chat template, so it may never have learnt to chat.", name)
    users, shared = collections.Counter(each.folder.resolve() for each in results.values()), SharedWeights()
    served = {}
    for name, result in results.items():
        model = load_result(
            result,
            choose_device(device),
            dtype=dtype,
            compute_dtype=compute_dtype,
            for_generation=True,
            shared=shared if users[result.folder.resolve()] > 1 else None,
        )
        tokens = _CACHE_BYTES // (4 * ft_models.cached_values(model) * len(results))
        served[name] = Served(speakers[name], ft_models.Engine(model, result.tokenizer, cache_tokens=tokens))
    return served
