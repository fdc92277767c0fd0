"""A run from its config to its result."""

import contextlib
import dataclasses
import logging
import math
import shutil
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

from ft_recipes.config import Config
from ft_recipes.data import Dataset
from ft_recipes.errors import RunError
from ft_recipes.failures import deferred_signals, explained, is_disk_full
from ft_recipes.job import Job
from ft_recipes.loggers import Loggers
from ft_recipes.loop import Loop, StepRecord
from ft_recipes.mechanics import (
    Mechanics,
)
from ft_recipes.outcome import best_of, restore_best, summarise, warn_if_worse
from ft_recipes.overview import Overview, describe
from ft_recipes.paths import user_path
from ft_recipes.placement import Placer
from ft_recipes.profiling.tracing import traced
from ft_recipes.recipes import find_recipe
from ft_recipes.results.report import write_report
from ft_recipes.results.samples import Sampler
from ft_recipes.resuming import check_agreement, check_resumable, result_settings
from ft_recipes.storage import first_format
from ft_recipes.storage.checkpoint import Checkpoint, Progress, newest_intact
from ft_recipes.storage.export import export
from ft_recipes.storage.identity import identity
from ft_recipes.storage.run_folder import RunFolder, new_run_path
from ft_recipes.storage.saver import Saver
from ft_recipes.warning_log import WarningLog

logger = logging.getLogger(__name__)

# The weights and two moments in a checkpoint, and the weights again in the result.
_COPIES_ON_DISK = 4
_SHARED_BY_PROCESSES = {"fsdp", "save_every_n_steps", "run_val_every_n_steps", "early_stopping_patience"}


class Run:
    """Making one checks everything and changes nothing; iterating over `train()` does the work.

    A distributed recipe needs `place`, such as `ft_distributed.Sharded`. `progress` gets the number of rows
    tokenised so far, and `reshape` may replace the training rows.
    Wrong input raises InputError or ft_models.ModelError.
    """

    def __init__(
        self,
        recipe: str,
        config: Config,
        *,
        place: Placer | None = None,
        progress: Callable[[int], None] | None = None,
        reshape: Callable[[Dataset], Dataset] | None = None,
    ) -> None:
        self._recipe = find_recipe(recipe).name
        self._warnings = WarningLog(list(config.warnings))
        with self._warnings.listening():
            self._job = Job.of(recipe, config, place, progress, reshape)
        self._config, self._placement = self._job.config, self._job.placement
        self._loop: Loop | None = None
        self._started = False
        self.overview: Overview = describe(self._job)
        self.summary: dict[str, Any] | None = None
        """The content of summary.json, once `train()` has ended."""

    @property
    def mechanics(self) -> Mechanics:
        """The settings that decide time and memory, with every `auto` resolved."""
        return (self._loop or self._job).mechanics

    def train(self) -> Iterator[StepRecord]:
        """Load the weights, yield each step's record, and write the result. Raises RunError."""
        self._start()
        job, config, placement, leads = self._job, self._config, self._placement, self._placement.rank == 0
        path = str(placement.exchange(config.output_dir or (leads and new_run_path(self._recipe)))[0])
        folder = RunFolder(user_path(path), config.model_copy(update={"output_dir": path}))
        settings = result_settings(
            config, job.inputs, list(map(identity, job.weights)), job.schedule, job.mechanics
        )
        with explained(folder.checkpoints), contextlib.ExitStack() as stack:
            stack.enter_context(self._warnings.listening())
            stack.callback(folder.release)
            checkpoint = self._enter(folder, settings)
            progress = checkpoint.progress if checkpoint else Progress()
            finished, earlier = self._is_over(progress), placement.exchange(folder.read_summary())[0]
            if (
                finished
                and earlier.get("steps") == progress.step
                and placement.exchange(folder.result.exists())[0]
            ):
                logger.info("This run has already finished.")
                self.summary = folder.as_found(earlier)
                return
            records = folder.begin(progress.step, finished) if leads else []
            loop = self._loop = job.load(checkpoint, folder.path)
            sampler = Sampler(
                folder.path, config, job.inputs.tokenizer, job.inputs.val, job.mechanics, placement.rank
            )
            if not checkpoint:
                progress = Progress(
                    val_loss_before=loop.validate(job.inputs.val)[0] if job.inputs.val else None
                )
                sampler.before(loop.model)
            loggers = stack.enter_context(
                Loggers(config, folder.path, first_step=progress.step + 1, rank=placement.rank)
            )

            if not finished:
                saver = Saver(folder.checkpoints, placement, config, settings, job.inputs.about())
                stack.callback(saver.wait)
                progress = yield from self._take_steps(loop, folder, saver, loggers, progress, records)
            self.summary = self._finish(loop, folder, sampler, records, progress)
            loggers.finish(self.summary)

    def rehearse(self, scratch_dir: Path, steps: int | None = None) -> Generator[StepRecord, None, None]:
        """Take the steps of `train`, or its first few, but validate, save and export nothing. Raises RunError."""
        self._start()
        # Only after planning, which goes by the whole run.
        self._job.schedule.steps = min(self._job.schedule.steps, steps or self._job.schedule.steps)
        with explained(scratch_dir / "checkpoints"):
            self._loop = self._job.load(None, scratch_dir)
            yield from self._loop.train(self._job.inputs.train, self._job.schedule, 1)

    def _start(self) -> None:
        if self._started:
            raise RuntimeError("A Run trains once. Make another, with resume_from_checkpoint to continue.")
        self._started = True

    def _take_steps(
        self,
        loop: Loop,
        folder: RunFolder,
        saver: Saver,
        loggers: Loggers,
        progress: Progress,
        records: list[StepRecord],
    ) -> Generator[StepRecord, None, Progress]:
        placement = self._placement
        steps = loop.train(self._job.inputs.train, self._job.schedule, progress.step + 1)
        steps = traced(
            steps, self._config.profiler, folder.path / "traces", placement, first_step=progress.step + 1
        )
        with deferred_signals(impatient=placement.world_size == 1) as stop, contextlib.closing(steps):
            for record in steps:
                progress = self._assess(record, loop, progress)
                # Each process has its own signals and its own clock, and all must save together.
                stops, due = zip(
                    *placement.exchange((stop.is_set(), saver.is_due(record.seconds))), strict=True
                )
                over, interrupted = self._is_over(progress), any(stops)
                asked_for = over or self._should_save(progress)
                saves = asked_for or interrupted or due[0]
                records.append(record)
                if placement.rank == 0:
                    folder.log(record, sync=saves)
                    loggers.log(record.as_line())
                try:
                    saver.wait(block=False)
                    if saves:
                        saver.save(
                            loop.model,
                            loop.optimizer,
                            progress,
                            last=over or interrupted,
                            timed=not (asked_for or interrupted),
                        )
                except Exception as error:
                    if not (over and is_disk_full(error)):
                        raise
                    logger.warning("The disk has no room for the last checkpoint. Trying the result alone.")
                yield record
                if over:
                    break
                if interrupted:
                    raise RunError(f"The run was stopped after step {record.step}.")
        return progress

    def _enter(self, folder: RunFolder, settings: dict[str, Any]) -> Checkpoint | None:
        """Claim the folder, and find the checkpoint that all processes continue from."""
        placement = self._placement
        if placement.rank == 0:
            folder.claim()
            needed = _COPIES_ON_DISK * sum(
                p.nbytes for p in self._job.assembly.setup.model.parameters() if p.requires_grad
            )
            if shutil.disk_usage(folder.path).free < needed:
                logger.warning(
                    "%s may lack the %.1f GB for a checkpoint and the result.", folder.path, needed / 1e9
                )
        placement.exchange(None)
        mechanics = dataclasses.asdict(self.mechanics) | self._config.model_dump(include=_SHARED_BY_PROCESSES)
        check_agreement(placement, settings | mechanics | {"output_dir": folder.token()})
        checkpoint = self._find_checkpoint(folder, settings)
        check_agreement(placement, {"the checkpoint to resume": checkpoint and checkpoint.progress})
        return checkpoint

    def _find_checkpoint(self, folder: RunFolder, settings: dict[str, Any]) -> Checkpoint | None:
        if not self._config.resume_from_checkpoint:
            return None
        checkpoint = newest_intact(folder.checkpoints, self._placement)
        if checkpoint is None:
            logger.warning("%s has no whole checkpoint, so the run starts from the beginning.", folder.path)
            return None
        job = self._job
        if checkpoint.format_version == 1:
            checkpoint = first_format.upgraded(checkpoint, settings, job.weights, self._config, job.inputs)
        check_resumable(checkpoint, settings, job.schedule.steps)
        logger.info("Resuming from %s.", checkpoint.path)
        return checkpoint

    def _assess(self, record: StepRecord, loop: Loop, progress: Progress) -> Progress:
        """Check the step's numbers, and validate if it is due."""
        every = self._config.run_val_every_n_steps
        if self._job.inputs.val and (
            self._job.schedule.ends_epoch(record.step) or (every and record.step % every == 0)
        ):
            record.val_loss, figures = loop.validate(self._job.inputs.val)
            record.figures |= figures
        for name in ("loss", "grad_norm", "val_loss"):
            if not math.isfinite(getattr(record, name) or 0):
                raise RunError(
                    f"The {name} of step {record.step} is non-finite ({getattr(record, name)}), so its update "
                    "was not kept. Lower optimizer.lr, or set clip_grad_norm=1."
                )
        return progress.after(record.step, record.val_loss)

    def _is_over(self, progress: Progress) -> bool:
        patience = self._config.early_stopping_patience or math.inf
        return progress.step == self._job.schedule.steps or progress.validations_since_best >= patience

    def _should_save(self, progress: Progress) -> bool:
        every = self._config.save_every_n_steps
        return (
            self._job.schedule.ends_epoch(progress.step)
            or (every is not None and progress.step % every == 0)
            or progress.best_step == progress.step
        )

    def _finish(
        self, loop: Loop, folder: RunFolder, sampler: Sampler, records: list[StepRecord], progress: Progress
    ) -> dict[str, Any]:
        job, placement = self._job, self._placement
        kept = restore_best(loop, folder, progress)
        export(
            job.assembly.setup.model, job.inputs.tokenizer, job.source, job.config, placement, folder.result
        )
        sampler.after(loop.model)
        summary = {"recipe": self._recipe, "result": str(folder.result)} | loop.objective.finish(
            loop, folder.path
        )
        summary |= summarise(loop, job.inputs, self.overview, records, progress, kept)
        warn_if_worse(self._recipe, job.config, records, progress, kept)
        summary |= best_of(folder, progress) | {"warnings": list(self._warnings.messages)}
        if placement.rank == 0:
            folder.write_summary(summary)
            write_report(folder.path)
        return placement.exchange(summary)[0]
