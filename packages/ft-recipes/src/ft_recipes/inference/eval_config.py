"""The keys of `ft eval`."""

from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationError

from ft_recipes.errors import InputError
from ft_recipes.settings.messages import explain
from ft_recipes.settings.metrics import BUILT_IN, AnswerPattern, MetricNames, split_names
from ft_recipes.settings.overrides import apply_override
from ft_recipes.settings.schema import NO_DATA, ComputeDtype, Count, Datasets, Dtype, Natural, Place
from ft_recipes.settings.section import Section

_TAKEN_AS_TYPED = ("answer_pattern", "task_path")
_NEEDS = {
    "answer_pattern": "metrics",
    "max_new_tokens": "metrics",
    "task_path": "tasks",
    "num_fewshot": "tasks",
    "apply_chat_template": "tasks",
}


class EvalConfig(Section):
    dataset: Datasets | None = None
    chat_template: Place | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    max_seq_len: Count | None = None
    limit: Count | None = None
    batch_size: Count = 256
    metrics: MetricNames = Field([])
    exact_match: bool = False
    """Short for `metrics=[exact_match]`."""
    answer_pattern: AnswerPattern | None = None
    max_new_tokens: Count | None = None
    tasks: Annotated[tuple[str, ...], BeforeValidator(split_names)] = ()
    task_path: Place | None = None
    num_fewshot: Natural | None = None
    apply_chat_template: bool = False
    device: str = "auto"
    dtype: Dtype = "auto"
    compute_dtype: ComputeDtype = "auto"

    @property
    def metric_names(self) -> list[str]:
        return list(dict.fromkeys(["exact_match"] * self.exact_match + self.metrics))


def load_eval_config(overrides: Iterable[str]) -> EvalConfig:
    """From `key=value` texts. Raises InputError."""
    settings: dict[str, Any] = {}
    for override in overrides:
        key, _, text = override.partition("=")
        if key in _TAKEN_AS_TYPED and text:
            settings[key] = text
        else:
            apply_override(settings, override)
    if isinstance(settings.get("dataset"), dict):
        settings["dataset"].setdefault("path", NO_DATA)
    try:
        config = EvalConfig.model_validate(settings)
    except ValidationError as error:
        raise InputError(explain(error, EvalConfig)) from None
    given = {"metrics": config.metric_names, "tasks": config.tasks}
    for key, needed in _NEEDS.items():
        if key in config.model_fields_set and not given[needed]:
            raise InputError(f"{key} has no effect without {needed}. Set {needed}, or remove {key}.")
    if config.answer_pattern and not set(config.metric_names) & set(BUILT_IN):
        raise InputError(
            "answer_pattern has no effect on a function, which gets the whole answer. Remove it."
        )
    return config
