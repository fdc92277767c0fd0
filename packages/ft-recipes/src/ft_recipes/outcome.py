"""The end of a run: its result and its summary."""

import logging
from typing import Any

import ft_memory
from ft_recipes.data.dataset import parts_of
from ft_recipes.environment import environment
from ft_recipes.inputs import Inputs
from ft_recipes.loop import Loop, StepRecord
from ft_recipes.overview import Overview
from ft_recipes.storage.checkpoint import Checkpoint, Progress
from ft_recipes.storage.run_folder import RunFolder

logger = logging.getLogger(__name__)


def restore_best(loop: Loop, folder: RunFolder, progress: Progress) -> Progress:
    """With early stopping, put back the weights of the best step. Returns the step whose weights are in place."""
    if not loop.config.early_stopping_patience or progress.best_step == progress.step:
        return progress
    best = Checkpoint.open(folder.checkpoints / f"step-{progress.best_step}")
    if best is None:
        logger.warning("Step %s was the best but has no checkpoint, so the last is kept.", progress.best_step)
        return progress
    best.load_weights(loop.model, loop.placement)
    return best.progress


def summarise(
    loop: Loop,
    inputs: Inputs,
    overview: Overview,
    records: list[StepRecord],
    progress: Progress,
    kept: Progress,
) -> dict[str, Any]:
    peaks = loop.placement.exchange(ft_memory.peak_memory_bytes(loop.placement.device))
    tokens, seconds = sum(record.tokens for record in records), sum(record.seconds for record in records)
    return {
        "steps": progress.step,
        "tokens": tokens,
        "train_seconds": seconds,
        "tokens_per_s": tokens / seconds if seconds else 0.0,
        "peak_memory_bytes": max(peaks + [record.peak_memory_bytes for record in records]),
        "val_loss_before": progress.val_loss_before,
        "val_loss": kept.val_loss,
        "stopped_early": progress.step < overview.steps,
        "result_step": kept.step,
        "rows": len(inputs.train),
        "formats": sorted({kind for part in parts_of(inputs.train) for kind in part.store.report["formats"]}),
        "chat_template_kwargs": inputs.tokenizer.template_kwargs,
        "dropped": inputs.train.dropped,
        "truncated": inputs.train.truncated,
        "skipped": inputs.train.skipped,
        "dtype": overview.dtype,
        "compute_dtype": overview.compute_dtype,
        "settings": loop.mechanics.settings(),
        **environment(loop.placement),
    }
