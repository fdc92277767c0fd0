"""Checkpoints of format 1, which knew a model by a sample of its weights, and data by older tokens."""

import filecmp
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from ft_recipes.build.inputs import Inputs
from ft_recipes.build.prepare import Prepared
from ft_recipes.config.loading import validated
from ft_recipes.data.dataset import parts_of
from ft_recipes.data.held_out import like_training
from ft_recipes.paths import absolute, user_path
from ft_recipes.settings import Config
from ft_recipes.settings.files import read_settings
from ft_recipes.storage.checkpoint import DATA, MANIFEST, MODEL, TEACHER, VALIDATION, Checkpoint, Progress
from ft_recipes.storage.identity import sampled_identity

logger = logging.getLogger(__name__)


def upgraded(
    checkpoint: Checkpoint, settings: dict[str, Any], prepared: Prepared, inputs: Inputs
) -> Checkpoint:
    """With this run's `settings` in place of those that it records in another way, wherever they agree."""
    old, progress, config = checkpoint.settings, checkpoint.progress, prepared.config
    model, *teachers = map(sampled_identity, prepared.weights)
    agreed = [key for key, now in ((MODEL, model), (TEACHER, teachers or None)) if old.get(key) == now]
    changed = [key for key in (DATA, VALIDATION) if old.get(key) != settings[key]]
    if changed and _may_be_same_data(checkpoint, config, inputs):
        logger.warning(
            "This ft renders the run's rows to other tokens than the one that saved %s, so that each turn "
            "follows its real prompt. Any further steps use the new tokens. That checkpoint cannot show whether "
            "the rows were edited too; if they were, or to train on the new tokens throughout, start anew.%s",
            checkpoint.path,
            " The held-out rows are drawn again, so some may have been trained on."
            if config.val_fraction
            else "",
        )
        agreed += changed
        if VALIDATION in changed:  # Losses on the old tokens cannot be compared with those to come.
            progress = Progress(progress.step, validations_since_best=progress.validations_since_best)
    return replace(checkpoint, settings=old | {key: settings[key] for key in agreed}, progress=progress)


def _may_be_same_data(checkpoint: Checkpoint, config: Config, inputs: Inputs) -> bool:
    """The settings and the files are the run's own, and there is a reason for other tokens."""
    path = checkpoint.path.parent.parent / "config.yaml"
    if not path.is_file():
        return False
    stored = validated(read_settings(path), path)
    if _reading(stored) != _reading(config):
        return False
    then, now = (
        [user_path(absolute(each.path)) for each in c.train_sets + c.val_sets] for c in (stored, config)
    )
    if not all(map(_may_be_same_file, then, now)):
        return False
    inherits = any(like_training(each, config.train_sets) != each for each in config.val_sets)
    if inherits and checkpoint.settings.get(DATA) == inputs.train.fingerprint:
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
    entries = (
        each.model_dump(exclude={"path", "image_dir", "encoding"})
        for each in config.train_sets + config.val_sets
    )
    # A stored config spells out as false what a command leaves unset.
    datasets = [{key: value for key, value in entry.items() if value} for entry in entries]
    template = config.chat_template and Path(config.chat_template).name
    return [datasets, template, config.chat_template_kwargs, config.max_seq_len, config.val_fraction]
