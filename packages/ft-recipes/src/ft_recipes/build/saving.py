"""Writing a run's result: an adapter for PEFT, or a whole model for transformers and vLLM."""

import collections
from collections.abc import Iterable
from pathlib import Path

from torch import Tensor

import ft_models
import ft_peft
from ft_recipes.build.prepare import Prepared
from ft_recipes.paths import absolute
from ft_recipes.storage import atomic


def export(prepared: Prepared, tokenizer: ft_models.Tokenizer, result: Path) -> None:
    model, config, placement = prepared.setup.model, prepared.config, prepared.placement
    saved = ((name, p) for name, p in model.named_parameters() if p.requires_grad or not config.lora)
    weights = placement.gather(saved)
    if placement.rank != 0:
        collections.deque(weights, maxlen=0)  # Every process takes part in each gather.
        return
    with atomic.writing(result) as partial:
        if config.lora:
            save_adapter(model, prepared.base, partial, weights)
        else:
            source = prepared.weights[0].folder
            ft_models.save_model(
                model, partial, source=source, weights=weights, stop_ids=sorted(tokenizer.stop_ids)
            )
        tokenizer.save(partial)


def save_adapter(
    model: ft_models.Model, base: str, folder: Path, weights: Iterable[tuple[str, Tensor]]
) -> None:
    ft_peft.save_adapter(model, folder, base_model=absolute(base), weights=weights)
    if model.config.image_tokens:  # A vision model's settings for images.
        model.config.image_tokens.save(folder)
