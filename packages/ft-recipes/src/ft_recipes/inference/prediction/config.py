"""The keys of `ft predict`, and how a run's own way of reading rows carries over to them."""

import logging
import os
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import ValidationError

from ft_recipes.config.loading import validated
from ft_recipes.data.records import printable
from ft_recipes.data.sources import with_held_out_files
from ft_recipes.errors import InputError
from ft_recipes.inference.eval_data import read_like_the_run
from ft_recipes.results.result import Result
from ft_recipes.settings.dataset import DatasetConfig, PromptsConfig
from ft_recipes.settings.messages import explain
from ft_recipes.settings.overrides import apply_override
from ft_recipes.settings.schema import Count, Place
from ft_recipes.settings.section import Section

logger = logging.getLogger(__name__)

Rows = str | os.PathLike[str] | Mapping[str, Any] | DatasetConfig
"""A path, or the keys of `dataset`."""

_ONLY_FOR_TRAINING = ("train_on_input", "packed", "truncate_texts", "keep_empty_answers", "weight")


class PredictConfig(Section):
    dataset: DatasetConfig
    chat_template: Place | None = None
    batch_size: Count = 64


def load_predict_config(overrides: Iterable[str]) -> PredictConfig:
    """From `key=value` texts. Raises InputError."""
    settings: dict[str, Any] = {}
    for override in overrides:
        apply_override(settings, override)
    if "dataset" not in settings:
        raise InputError("There are no rows to answer. Add dataset.path=prompts.jsonl.")
    return _validated(settings)


def reading_of(rows: Rows, result: Result) -> PromptsConfig:
    """Keys that `rows` leaves open are filled as `ft eval` fills them. Raises InputError."""
    given = _validated({"dataset": {"path": rows} if isinstance(rows, str | os.PathLike) else rows}).dataset
    if idle := [key for key in _ONLY_FOR_TRAINING if key in given.model_fields_set]:
        raise InputError(f"dataset.{idle[0]} has an effect only on training. Remove it.")
    entry: DatasetConfig = PromptsConfig(**given.model_dump(exclude_unset=True), train_on_input=False)
    if result.run:
        entry = read_like_the_run(entry, validated(result.settings, result.run / "config.yaml"))
    elif "system_prompt" not in given.model_fields_set:
        entry = entry.model_copy(update={"system_prompt": result.system_prompt})
    of_split = with_held_out_files(entry)
    if of_split.split != entry.split:
        logger.warning(
            "%s: only its %s files are read. Set dataset.split for others, or dataset.all_files=true for all.",
            *(printable(entry.path), of_split.split),
        )
    # A run may have left its bad rows out. Here they are a matter for whoever reads the output.
    return PromptsConfig(**dict(of_split)).model_copy(update={"skip_bad_rows": given.skip_bad_rows})


def _validated(settings: dict[str, Any]) -> PredictConfig:
    try:
        return PredictConfig.model_validate(settings)
    except ValidationError as error:
        raise InputError(explain(error, PredictConfig)) from None
