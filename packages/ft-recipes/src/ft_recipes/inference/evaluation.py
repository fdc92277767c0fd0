"""Measuring a result: loss and perplexity, exact match, and lm-eval's tasks."""

import dataclasses
import functools
import importlib.util
import itertools
import logging
import math
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import BeforeValidator, ValidationError, field_validator
from torch import nn

from ft_recipes.build.mechanics import choose_device
from ft_recipes.build.objective import Objective
from ft_recipes.config.loading import validated
from ft_recipes.data import Dataset, DatasetConfig, Example, load_data
from ft_recipes.data.batches import count_targets, micro_batches
from ft_recipes.data.held_out import like_training, same_source
from ft_recipes.data.sources import with_held_out_files
from ft_recipes.errors import InputError, RunError
from ft_recipes.inference.answers import examples_of
from ft_recipes.inference.exact_match import ExactMatch
from ft_recipes.paths import absolute
from ft_recipes.results.loading import adapted_architecture, load_result
from ft_recipes.results.result import Result
from ft_recipes.settings import Config
from ft_recipes.settings.messages import explain
from ft_recipes.settings.overrides import apply_override
from ft_recipes.settings.schema import NO_DATA, ComputeDtype, Count, Datasets, Dtype, Natural, Place
from ft_recipes.settings.section import Section

logger = logging.getLogger(__name__)

_MICRO_BATCH_TOKENS = 1024
_TAKEN_AS_TYPED = ("answer_pattern", "task_path")
_NEEDS = {
    "answer_pattern": "exact_match",
    "max_new_tokens": "exact_match",
    "task_path": "tasks",
    "num_fewshot": "tasks",
    "apply_chat_template": "tasks",
}
Progress = Callable[[str, int], None]
"""Gets what is being done, and how many items of it are finished."""


def _names(value: Any) -> Any:
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


class EvalConfig(Section):
    dataset: Datasets | None = None
    chat_template: Place | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    max_seq_len: Count | None = None
    limit: Count | None = None
    batch_size: Count = 256
    exact_match: bool = False
    answer_pattern: str | None = None
    max_new_tokens: Count | None = None
    tasks: Annotated[tuple[str, ...], BeforeValidator(_names)] = ()
    task_path: Place | None = None
    num_fewshot: Natural | None = None
    apply_chat_template: bool = False
    device: str = "auto"
    dtype: Dtype = "auto"
    compute_dtype: ComputeDtype = "auto"

    @field_validator("answer_pattern")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            groups = re.compile(pattern or "").groups
        except re.error as error:
            raise ValueError(f"not a regular expression ({error})") from None
        if groups > 1:
            raise ValueError("has more than one group; write (?:...) for those that are not the answer")
        return pattern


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
    for key, needed in _NEEDS.items():
        if key in config.model_fields_set and not getattr(config, needed):
            raise InputError(f"{key} has no effect without {needed}. Set {needed}, or remove {key}.")
    return config


def evaluate(
    result: Result, config: EvalConfig, progress: Progress = lambda what, done: None
) -> dict[str, Any]:
    """With no `dataset` and no `tasks`, a run is measured on its own held-out rows. Raises InputError."""
    device = choose_device(config.device)
    figures: dict[str, Any] = {}
    result = result.prompted_with(config.chat_template_kwargs or {}, config.chat_template)
    data = _read_data(result, config) if config.dataset or config.exact_match or not config.tasks else None
    exam = None
    if data and config.exact_match:
        exam = ExactMatch(result.tokenizer, data.questions(), config.answer_pattern, config.max_new_tokens)
    dtypes = config.model_dump(include={"dtype", "compute_dtype"})
    load = functools.cache(
        lambda: load_result(result, device, **dtypes, for_generation=config.exact_match or bool(config.tasks))
    )
    if config.tasks:
        if importlib.util.find_spec("lm_eval") is None:
            raise InputError("tasks needs a library that is missing. Run `pip install lm-eval`.")
        from ft_recipes.inference.harness import run_tasks

        context = result.architecture.max_position_embeddings
        options = config.model_dump(include={"limit", "num_fewshot", "apply_chat_template"})
        longest = min(config.max_seq_len or context, context)
        figures["tasks"] = run_tasks(
            config.tasks, config.task_path, load, result.tokenizer, longest, **options
        )
    if data:
        figures |= _loss(load(), data.examples(), config.batch_size, device, progress)
        figures |= {key: getattr(data.rows, key) for key in ("dropped", "truncated", "skipped")}
    if exam:
        figures |= exam.score(load(), functools.partial(progress, "Generating answers"))
    return figures


@dataclasses.dataclass(frozen=True)
class _Data:
    rows: Dataset
    load_questions: Callable[[], Dataset]
    packed: bool
    limit: int | None

    def examples(self) -> Iterable[Example]:
        """Those of the first rows. A conversation may give several; of a pair, the chosen side counts."""
        rows: Iterable[list[Example]] = (self.rows[index] for index in range(len(self.rows)))
        if self.packed or self.rows.pairs:
            rows = ([example] for example in examples_of(self.rows))
        return itertools.chain.from_iterable(itertools.islice(rows, self.limit))

    def questions(self) -> list[Example]:
        return list(itertools.islice(examples_of(self.load_questions()), self.limit))


def _read_data(result: Result, config: EvalConfig) -> _Data:
    run = validated(result.settings, result.run / "config.yaml") if result.run else None

    # With no path, the dataset's keys change how the run's own held-out rows are read.
    is_own, changes = not config.dataset, {}
    if isinstance(config.dataset, DatasetConfig) and config.dataset.path == NO_DATA:
        is_own, changes = True, config.dataset.model_dump(exclude_unset=True, exclude={"path"})

    def load(
        sets: Sequence[DatasetConfig], fraction: float | None = None, trained: Sequence[DatasetConfig] = ()
    ) -> _Data:
        """The rows of `sets`, or the `fraction` held out of them, without the prompts of `trained`."""
        rows = functools.partial(read, *((trained, sets) if trained else (sets, [])), fraction)
        return _Data(rows(), lambda: rows(questions=True), any(each.packed for each in sets), config.limit)

    def read(
        train: Sequence[DatasetConfig],
        val: Sequence[DatasetConfig],
        fraction: float | None,
        *,
        questions: bool = False,
    ) -> Dataset:
        seed, pairs = run.seed if run else 0, bool(run and run.method.pairs and is_own)
        rows, held_out = load_data(
            train,
            val,
            tokenizer=result.tokenizer,
            max_seq_len=config.max_seq_len or (run.max_seq_len if run else None),
            context=result.architecture.max_position_embeddings,
            val_fraction=fraction,
            val_split=run.val_split if run else "prompt",
            seed=seed,
            pairs=pairs,
            questions=questions,
            image_tokens=getattr(result.architecture, "image_tokens", None),
        )
        size = adapted_architecture(result).vocab_size
        if (held_out or rows).highest_id >= size:
            raise InputError(
                f"The data has token {(held_out or rows).highest_id}, and the model only {size} tokens. "
                "Use the tokenizer that was published with these weights."
            )
        return held_out or rows

    if config.dataset and not is_own:
        given = config.dataset if isinstance(config.dataset, list) else [config.dataset]
        sets = (_read_like_the_run(each, run) if run else _prompted_like(each, result) for each in given)
        return load(list(map(with_held_out_files, sets)))
    if run and (run.val_sets or run.val_fraction):
        train, val = (
            [each.model_copy(update=changes) for each in sets] for sets in (run.train_sets, run.val_sets)
        )
        changed = run.model_copy(update={"dataset": train, "dataset_val": val or None})
        entries = [_held_out(each, changed) for each in val] or train
        stored = list(result.checkpoint.settings.values()) if result.checkpoint else []
        data = load(entries, run.val_fraction)
        # The training rows are read only if the run may have left some of these out for their prompts.
        if val and run.val_split == "prompt" and data.rows.fingerprint not in stored:
            data = load(entries, trained=run.train_sets)
        if stored and data.rows.fingerprint not in stored:
            logger.warning(
                "These are not the rows that the run held out: its data, max_seq_len or the way in which ft "
                "renders them has changed.%s",
                " Some may have been trained on." if run.val_fraction else "",
            )
        return data
    reason = "This run had no held-out rows" if run else "There is nothing to evaluate on"
    raise InputError(f"{reason}. Add dataset.path=test.jsonl, or tasks=[hellaswag] for one of lm-eval's.")


def _held_out(entry: DatasetConfig, run: Config) -> DatasetConfig:
    """As the run read it, and with the split that a hub dataset or a folder has under dataset_val."""
    if not entry.split and not Path(absolute(entry.path)).is_absolute():
        entry = entry.model_copy(update={"split": "validation"})
    return with_held_out_files(like_training(entry, run.train_sets))


def _prompted_like(given: DatasetConfig, result: Result) -> DatasetConfig:
    """Without its run, a result still knows its system prompt."""
    if "system_prompt" in given.model_fields_set:
        return given
    return given.model_copy(update={"system_prompt": result.system_prompt})


def _read_like_the_run(given: DatasetConfig, run: Config) -> DatasetConfig:
    """One of the run's files is read as it was then, and another as held-out rows would have been."""
    typed = given.model_dump(exclude_unset=True)
    if "system_prompt" in typed:  # Only in a stored config does null stand for a key that was left out.
        typed["system_prompt"] = typed["system_prompt"] or ""
    own = [_held_out(each, run) for each in run.val_sets if same_source(each, given)]
    own += [each for each in run.train_sets if same_source(each, given)]
    if own:
        return own[0].model_copy(update={"weight": None} | typed)
    switches = ("packed", "truncate_texts", "keep_empty_answers", "lenient")
    like_run = {key: all(getattr(each, key) for each in run.train_sets) for key in switches}
    entry = given.model_copy(update=like_run | typed)
    if not Path(absolute(entry.path)).is_absolute():
        entry = entry.model_copy(update={"split": entry.split or "train"})
    mapped = [_held_out(each, run) for each in run.val_sets if each.column_map]
    known = [each.column_map for each in run.train_sets]
    return like_training(entry, [*run.train_sets, *(each for each in mapped if each.column_map not in known)])


@torch.no_grad()
def _loss(
    model: nn.Module, examples: Iterable[Example], batch_size: int, device: torch.device, progress: Progress
) -> dict[str, Any]:
    total, count, tokens, targets = 0.0, 0, 0, 0
    objective, waiting = Objective(), iter(examples)
    while portion := list(itertools.islice(waiting, batch_size)):
        for batch in micro_batches([[example] for example in portion], _MICRO_BATCH_TOKENS, 0, 1):
            total += objective(model, batch._replace(ids=batch.ids.to(device))).item()
            count += len(batch.lengths)
            progress("Measuring the loss", count)
        tokens += sum(len(example.ids) for example in portion)
        targets += count_targets(portion)
    loss = total / targets
    if not math.isfinite(loss):
        raise RunError(f"The loss is {loss}. The model's weights may have diverged; try compute_dtype=fp32.")
    perplexity = math.exp(loss) if loss < math.log(torch.finfo(torch.float64).max) else None
    return {
        "loss": loss,
        "perplexity": perplexity,
        "examples": count,
        "tokens": tokens,
        "target_tokens": targets,
    }
