"""The settings that must be the same across a resume, and across a run's processes."""

import filecmp
import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from ft_recipes.config import Config
from ft_recipes.config.loading import read_settings
from ft_recipes.data.dataset import parts_of
from ft_recipes.data.held_out import like_training
from ft_recipes.errors import InputError
from ft_recipes.inputs import Inputs
from ft_recipes.mechanics import Mechanics
from ft_recipes.paths import absolute, user_path
from ft_recipes.placement import Placement
from ft_recipes.schedule import Schedule
from ft_recipes.storage.checkpoint import MANIFEST, Checkpoint, Progress

logger = logging.getLogger(__name__)

_GLOBAL_BATCH = "global batch (batch_size x gradient_accumulation_steps x processes)"
_MODEL, _TEACHER, _DATA, _VALIDATION = "base model", "teacher", "training data", "validation data"
# Raised when ft comes to turn the same conversations into other tokens.
_RENDERING, _RENDERING_VERSION = "rendering", 2
# These leave the saved tensors and the position in the data meaningful.
_MAY_CHANGE = (
    "epochs",
    "max_steps",
    "clip_grad_norm",
    "lr_scheduler.",
    "optimizer.",
    "lora.dropout",
    "float8",
)


def result_settings(
    config: Config, inputs: Inputs, models: list[str], schedule: Schedule, mechanics: Mechanics
) -> dict[str, Any]:
    """Everything that decides the result. `models` has the fingerprints of the base and of any teacher."""
    settings: dict[str, Any] = {
        _MODEL: models[0],
        _TEACHER: models[1:] or None,
        _DATA: inputs.train.fingerprint,
        _VALIDATION: inputs.val.fingerprint if inputs.val else None,
        _RENDERING: _RENDERING_VERSION,
        _GLOBAL_BATCH: schedule.global_batch,
        "dtype": str(mechanics.dtype).removeprefix("torch."),
    }
    dumped = config.model_dump()
    for key in ("seed", "shuffle", "epochs", "max_steps", "max_steps_per_epoch", "clip_grad_norm"):
        settings[key] = dumped[key]
    settings["float8"] = config.float8 or None
    settings["added_tokens"] = config.added_tokens or None
    for section in ("lora", "optimizer", "lr_scheduler", "vision", "distill", "qat", "dpo", "options"):
        settings |= {f"{section}.{key}": value for key, value in (dumped[section] or {}).items()}
    return json.loads(json.dumps(settings))


def check_agreement(placement: Placement, settings: dict[str, Any]) -> None:
    """Processes that differ would train silently on a mixture, or wait for each other for ever."""
    first, *others = placement.exchange(settings)
    for rank, other in enumerate(others, 1):
        if different := [key for key in first | other if first.get(key) != other.get(key)]:
            raise InputError(
                f"Rank {rank} and rank 0 differ in: {', '.join(different)}. Give every machine the same "
                "command and files, and an output_dir on a file system that they share."
            )


def resumable(
    checkpoint: Checkpoint, settings: dict[str, Any], steps: int, config: Config, inputs: Inputs
) -> Checkpoint:
    """The checkpoint to go on from. Raises InputError if it is of another run than `settings` describe."""
    if checkpoint.settings.get(_RENDERING) != _RENDERING_VERSION:
        checkpoint = _with_new_rendering(checkpoint, settings, config, inputs)
    _check_settings(checkpoint, settings, steps)
    return checkpoint


def _with_new_rendering(
    checkpoint: Checkpoint, settings: dict[str, Any], config: Config, inputs: Inputs
) -> Checkpoint:
    """A checkpoint knows its data only by the tokens, so other signs must show that the rows are the same."""
    changed = {
        key: settings[key] for key in (_DATA, _VALIDATION) if checkpoint.settings.get(key) != settings[key]
    }
    updated = replace(checkpoint, settings=checkpoint.settings | {_RENDERING: _RENDERING_VERSION})
    if not changed or not _may_be_same_data(checkpoint, config, inputs):
        return updated
    logger.warning(
        "This ft renders the run's rows to other tokens than the one that saved %s, so that each turn follows "
        "its real prompt. The run goes on with the new tokens. That checkpoint cannot show whether the rows "
        "were edited too; if they were, or to train on the new tokens throughout, start anew.%s",
        checkpoint.path,
        " The held-out rows are drawn again, so some may have been trained on."
        if config.val_fraction
        else "",
    )
    # Losses on the old tokens cannot be compared with those to come.
    progress = checkpoint.progress
    if _VALIDATION in changed:
        progress = Progress(progress.step, validations_since_best=progress.validations_since_best)
    return replace(updated, settings=updated.settings | changed, progress=progress)


def _may_be_same_data(checkpoint: Checkpoint, config: Config, inputs: Inputs) -> bool:
    """The settings and the files are the run's own, and there is a reason for other tokens."""
    stored = Config.model_validate(read_settings(checkpoint.path.parent.parent / "config.yaml"))
    if _reading(stored) != _reading(config):
        return False
    then, now = (
        [user_path(absolute(each.path)) for each in c.train_sets + c.val_sets] for c in (stored, config)
    )
    if not all(map(_may_be_same_file, then, now)):
        return False
    inherits = any(like_training(each, config.train_sets) != each for each in config.val_sets)
    if inherits and checkpoint.settings.get(_DATA) == inputs.train.fingerprint:
        return True
    parts = [part for data in (inputs.train, inputs.val) if data for part in parts_of(data)]
    saved = (checkpoint.path / MANIFEST).stat().st_mtime
    is_untouched = all(file.is_file() and file.stat().st_mtime < saved for file in then)
    return is_untouched or not all(part.store.report["only_plain_chats"] for part in parts)


def _may_be_same_file(then: Path, now: Path) -> bool:
    """If the earlier one is gone, it may have been moved."""
    if not then.exists() or then == now:
        return then.name == now.name
    return then.is_file() and now.is_file() and filecmp.cmp(then, now, shallow=False)


def _reading(config: Config) -> list[Any]:
    datasets = [
        each.model_dump(exclude={"path", "image_dir", "encoding"})
        for each in config.train_sets + config.val_sets
    ]
    template = config.chat_template and Path(config.chat_template).name
    return [datasets, template, config.chat_template_kwargs, config.max_seq_len, config.val_fraction]


def _check_settings(checkpoint: Checkpoint, settings: dict[str, Any], steps: int) -> None:
    fatal: list[str] = []
    tolerated: list[str] = []
    for key in dict.fromkeys([*checkpoint.settings, *settings]):
        before, now = checkpoint.settings.get(key), settings.get(key)
        if before != now:
            text = (
                f"the {key} changed"
                if key in (_MODEL, _TEACHER, _DATA, _VALIDATION)
                else f"{key} was {before} and is {now}"
            )
            (tolerated if key.startswith(_MAY_CHANGE) and key != "optimizer.name" else fatal).append(text)
    if checkpoint.progress.step > steps:
        fatal += [*tolerated, f"the run now ends at step {steps}"]
    if fatal:
        raise InputError(
            f"The run cannot continue from {checkpoint.path}: {'; '.join(fatal)}. "
            "Restore the earlier settings, or start anew in another output_dir."
        )
    if tolerated:
        logger.warning(
            "Since %s was saved, %s. The remaining steps follow the new settings.",
            checkpoint.path,
            "; ".join(tolerated),
        )
