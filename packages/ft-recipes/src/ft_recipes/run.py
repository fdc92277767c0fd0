"""A run from its config to its result."""

import contextlib
import logging
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ft_memory
import ft_models
from ft_recipes.config import Config
from ft_recipes.config.rules import check_rules
from ft_recipes.environment import environment
from ft_recipes.errors import InputError, RunError
from ft_recipes.failures import deferred_signals, explained
from ft_recipes.inputs import fingerprint, read_inputs, warn_of_untrained_tokens
from ft_recipes.loop import Loop, StepRecord
from ft_recipes.mechanics import choose_device, choose_mechanics, choose_optimizer
from ft_recipes.objective import NextToken
from ft_recipes.overview import Overview, describe
from ft_recipes.placement import OneDevice, Placement, Placer
from ft_recipes.preparation import build_trainable, materialise
from ft_recipes.recipes import find_recipe, refuse_processes
from ft_recipes.resuming import check_resumable, result_settings
from ft_recipes.schedule import Schedule
from ft_recipes.storage.checkpoint import Checkpoint, Progress, newest_whole
from ft_recipes.storage.export import export
from ft_recipes.storage.run_folder import RunFolder, new_run_path
from ft_recipes.storage.saver import Saver

logger = logging.getLogger(__name__)


class Run:
    """Making one checks everything and changes nothing; iterating over `train()` does the work.

    A distributed recipe needs `place`, such as `ft_distributed.Sharded`. `progress` gets the number of rows
    tokenised so far. Wrong input raises InputError or ft_models.ModelError.
    """

    def __init__(
        self,
        recipe: str,
        config: Config,
        *,
        place: Placer | None = None,
        progress: Callable[[int], None] | None = None,
    ) -> None:
        check_rules(find_recipe(recipe), config)
        self._recipe, self._config = recipe, config
        self._placement = placement = _place(recipe, config, place)
        self._optimizer = choose_optimizer(config, placement.device)
        if config.output_dir is not None and placement.rank == 0:
            RunFolder(Path(config.output_dir).expanduser()).check(config)
        self._inputs = inputs = read_inputs(config, progress)
        self._schedule = Schedule(config, len(inputs.train), placement.world_size)

        self._source = ft_models.model_folder(config.model)
        self._weights = ft_models.Weights(self._source, ft_models.build_model(inputs.architecture))
        self._mechanics = choose_mechanics(
            config, inputs.architecture, self._weights.dtype, placement.device, inputs.train.longest
        )
        if config.lora:
            warn_of_untrained_tokens(inputs, self._weights)
        self._model = build_trainable(inputs.architecture, config, self._mechanics.dtype)

        self.overview: Overview = describe(
            config, inputs, self._model, self._schedule, self._mechanics, placement
        )
        self.summary: dict[str, Any] | None = None
        """The content of summary.json, once `train()` has ended."""

    def train(self) -> Iterator[StepRecord]:
        """Load the weights, yield each step's record, and write the result. Raises RunError."""
        if not next(self._model.parameters()).is_meta:
            raise RuntimeError("A Run trains once. Make another, with resume_from_checkpoint to continue.")
        config, placement, leads = self._config, self._placement, self._placement.rank == 0
        path = placement.exchange(config.output_dir or (leads and str(new_run_path(self._recipe))))[0]
        self._config = config = config.model_copy(update={"output_dir": path})
        folder = RunFolder(Path(str(path)).expanduser())
        with explained(folder.checkpoints), contextlib.ExitStack() as stack:
            stack.callback(folder.release)
            if leads:
                folder.claim(config)
            placement.exchange(None)
            if not all(placement.exchange(folder.path.is_dir())):
                raise InputError(
                    f"Some processes cannot see {folder.path}. Put output_dir on a shared file system."
                )

            settings = result_settings(
                config, self._inputs, fingerprint(self._weights), self._schedule, self._mechanics
            )
            checkpoint = self._find_checkpoint(folder, settings)
            progress = checkpoint.progress if checkpoint else Progress()
            records = folder.begin(config, progress.step, self._is_over(progress)) if leads else []
            loop = self._load(checkpoint, folder.path)
            if self._inputs.val and not checkpoint:
                progress = Progress(val_loss_before=loop.validate(self._inputs.val))

            saver = Saver(folder.checkpoints, placement, settings, config.keep_last_n_checkpoints)
            stack.callback(saver.wait)
            stop = stack.enter_context(deferred_signals(impatient=placement.world_size == 1))
            steps = (
                ()
                if self._is_over(progress)
                else loop.train(self._inputs.train, self._schedule, progress.step + 1)
            )
            for record in steps:
                progress = self._assess(record, loop, progress)
                records.append(record)
                over, interrupted = self._is_over(progress), any(placement.exchange(stop.is_set()))
                if leads:
                    folder.log(record)
                saver.wait(block=False)
                if over or interrupted or self._should_save(progress):
                    if leads:
                        folder.sync_metrics()
                    saver.save(self._model, loop.optimizer, progress, last=over or interrupted)
                yield record
                if over:
                    break
                if interrupted:
                    raise RunError(f"The run was stopped after step {record.step}.")
            self._finish(folder, records, progress)

    def _find_checkpoint(self, folder: RunFolder, settings: dict[str, Any]) -> Checkpoint | None:
        if not self._config.resume_from_checkpoint:
            return None
        checkpoint = newest_whole(folder.checkpoints)
        if checkpoint is None:
            logger.warning("%s has no whole checkpoint, so the run starts from the beginning.", folder.path)
            return None
        check_resumable(checkpoint, settings, self._schedule.steps)
        logger.info("Resuming from %s.", checkpoint.path)
        return checkpoint

    def _load(self, checkpoint: Checkpoint | None, scratch_dir: Path) -> Loop:
        model, placement, mechanics = self._model, self._placement, self._mechanics
        materialise(model, self._weights, self._config, mechanics, placement, scratch_dir)
        optimizer = self._optimizer.build(model.named_parameters())
        if checkpoint:
            checkpoint.load_weights(model, placement)
            checkpoint.load_optimizer(optimizer)
        objective = NextToken(placement.device, mechanics.compile)
        return Loop(model, optimizer, objective, placement, self._config, mechanics)

    def _assess(self, record: StepRecord, loop: Loop, progress: Progress) -> Progress:
        """Check the step's numbers, and validate if it is due."""
        every = self._config.run_val_every_n_steps
        if self._inputs.val and (
            self._schedule.ends_epoch(record.step) or (every and record.step % every == 0)
        ):
            record.val_loss = loop.validate(self._inputs.val)
        for name in ("loss", "grad_norm", "val_loss"):
            if not math.isfinite(getattr(record, name) or 0):
                raise RunError(
                    f"The {name} of step {record.step} is non-finite ({getattr(record, name)}), so its update "
                    "was not kept. Lower optimizer.lr, or set clip_grad_norm=1."
                )
        return progress.after(record.step, record.val_loss)

    def _is_over(self, progress: Progress) -> bool:
        patience = self._config.early_stopping_patience or math.inf
        return progress.step == self._schedule.steps or progress.validations_since_best >= patience

    def _should_save(self, progress: Progress) -> bool:
        every = self._config.save_every_n_steps
        return (
            self._schedule.ends_epoch(progress.step)
            or (every is not None and progress.step % every == 0)
            or (self._config.early_stopping_patience is not None and progress.best_step == progress.step)
        )

    def _finish(self, folder: RunFolder, records: list[StepRecord], progress: Progress) -> None:
        placement, inputs, kept = self._placement, self._inputs, progress
        if self._config.early_stopping_patience and progress.best_step != progress.step:
            if best := Checkpoint.open(folder.checkpoints / f"step-{progress.best_step}"):
                best.load_weights(self._model, placement)
                kept = best.progress
            else:
                logger.warning(
                    "Step %s was the best but has no checkpoint, so the last is kept.", progress.best_step
                )
        result = export(self._model, inputs.tokenizer, self._source, self._config, placement, folder.path)
        peaks = placement.exchange(ft_memory.peak_memory_bytes(placement.device))
        tokens, seconds = sum(record.tokens for record in records), sum(record.seconds for record in records)
        self.summary = {
            "recipe": self._recipe,
            "steps": progress.step,
            "tokens": tokens,
            "train_seconds": seconds,
            "tokens_per_s": tokens / seconds if seconds else 0.0,
            "peak_memory_bytes": max(peaks + [record.peak_memory_bytes for record in records]),
            "val_loss_before": progress.val_loss_before,
            "val_loss": kept.val_loss,
            "stopped_early": progress.step < self._schedule.steps,
            "result": str(result),
            "result_step": kept.step,
            "rows": len(inputs.train),
            "dropped": inputs.train.dropped,
            "truncated": inputs.train.truncated,
            "skipped": inputs.train.skipped,
            **environment(placement),
        }
        if placement.rank == 0:
            folder.write_summary(self.summary)
        self.summary = placement.exchange(self.summary)[0]


def _place(recipe: str, config: Config, place: Placer | None) -> Placement:
    device = choose_device(config.device)
    if config.fsdp is None:
        refuse_processes(
            recipe, int(os.environ.get("WORLD_SIZE") or os.environ.get("SLURM_STEP_NUM_TASKS") or 1)
        )
        return OneDevice(device)
    if place is None:
        raise InputError(f"{recipe} needs a placement. Pass place=ft_distributed.Sharded.")
    try:
        return place(str(device), sharding=config.fsdp.sharding, cpu_offload=config.fsdp.cpu_offload)
    except ValueError as error:
        raise InputError(str(error)) from None
