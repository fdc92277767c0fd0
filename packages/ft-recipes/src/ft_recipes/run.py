"""A run from its config to its result."""

import contextlib
import dataclasses
import logging
import math
import os
import shutil
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

import ft_memory
import ft_models
from ft_recipes.assembly import Assembly
from ft_recipes.config import Config
from ft_recipes.config.rules import check_rules
from ft_recipes.data import Dataset
from ft_recipes.errors import InputError, RunError
from ft_recipes.failures import deferred_signals, explained, is_disk_full
from ft_recipes.inputs import fingerprint, read_inputs, warn_of_untrained_tokens
from ft_recipes.loop import Loop, StepRecord
from ft_recipes.mechanics import advise, choose_device, choose_mechanics, choose_optimizer, stored_dtype
from ft_recipes.outcome import restore_best, summarise
from ft_recipes.overview import Overview, describe
from ft_recipes.paths import user_path
from ft_recipes.placement import OneDevice, Placement, Placer
from ft_recipes.planning.auto import resolve
from ft_recipes.planning.recovery import recover
from ft_recipes.planning.workload import Workload
from ft_recipes.recipes import find_recipe, refuse_processes
from ft_recipes.resuming import check_agreement, check_resumable, result_settings
from ft_recipes.schedule import Schedule
from ft_recipes.storage.checkpoint import Checkpoint, Progress, newest_whole
from ft_recipes.storage.export import export
from ft_recipes.storage.run_folder import RunFolder, new_run_path
from ft_recipes.storage.saver import Saver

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
        found = find_recipe(recipe)
        check_rules(found, config)
        self._recipe, self._config = recipe, config
        self._placement = placement = _place(recipe, config, place)
        self._optimizer = choose_optimizer(config, placement.device)
        if config.output_dir is not None and placement.rank == 0:
            RunFolder(user_path(config.output_dir), config).check()
        inputs = read_inputs(config, progress, pairs=found.pairs)
        self._inputs = inputs = (
            dataclasses.replace(inputs, train=reshape(inputs.train)) if reshape else inputs
        )
        self._schedule = Schedule(config, len(inputs.train), placement.world_size)

        self._source = ft_models.model_folder(config.model)
        weights = ft_models.Weights(self._source, ft_models.build_model(inputs.architecture))
        if config.lora:
            warn_of_untrained_tokens(inputs, weights)
        dtype = stored_dtype(config, weights.dtype)
        self._assembly = assembly = Assembly.of(
            found, config, inputs.architecture, dtype, placement, inputs=inputs, steps=self._schedule.steps
        )
        self._model, self._weights = assembly.setup.model, [weights, *assembly.frozen_weights()]
        try:
            self._optimizer.check(self._model.parameters())
        except ValueError as error:
            raise InputError(f"optimizer: {error}.") from None
        self._workload = workload = Workload.of(
            config, inputs.train, self._schedule, assembly.objective, placement.world_size
        )
        blocks = len(ft_memory.find_blocks(self._model))
        base = choose_mechanics(
            config, inputs.architecture, weights.dtype, placement.device, workload, blocks=blocks
        )
        self.mechanics = resolve(found, assembly, inputs.architecture, base, workload)
        """The settings that decide time and memory, with every `auto` resolved."""
        advise(config, inputs.architecture, self.mechanics, workload)
        self._started = False

        self.overview: Overview = describe(
            config, inputs, self._model, self._schedule, self.mechanics, placement
        )
        self.summary: dict[str, Any] | None = None
        """The content of summary.json, once `train()` has ended."""

    def train(self) -> Iterator[StepRecord]:
        """Load the weights, yield each step's record, and write the result. Raises RunError."""
        self._start()
        config, placement, leads = self._config, self._placement, self._placement.rank == 0
        path = str(placement.exchange(config.output_dir or (leads and new_run_path(self._recipe)))[0])
        folder = RunFolder(user_path(path), config.model_copy(update={"output_dir": path}))
        settings = result_settings(
            config, self._inputs, list(map(fingerprint, self._weights)), self._schedule, self.mechanics
        )
        with explained(folder.checkpoints), contextlib.ExitStack() as stack:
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
                self.summary = earlier | {"result": str(folder.result)}
                return
            records = folder.begin(progress.step, finished) if leads else []
            loop = self._load(checkpoint, folder.path)
            if self._inputs.val and not checkpoint:
                progress = Progress(val_loss_before=loop.validate(self._inputs.val)[0])

            if not finished:
                saver = Saver(folder.checkpoints, placement, settings, config.keep_last_n_checkpoints)
                stack.callback(saver.wait)
                progress = yield from self._take_steps(loop, folder, saver, progress, records)
            self._finish(loop, folder, records, progress)

    def rehearse(self, scratch_dir: Path) -> Iterator[StepRecord]:
        """Take the same steps as `train`, but validate, save and export nothing. Raises RunError."""
        self._start()
        with explained(scratch_dir / "checkpoints"):
            yield from self._load(None, scratch_dir).train(self._inputs.train, self._schedule, 1)

    def _start(self) -> None:
        if self._started:
            raise RuntimeError("A Run trains once. Make another, with resume_from_checkpoint to continue.")
        self._started = True

    def _take_steps(
        self, loop: Loop, folder: RunFolder, saver: Saver, progress: Progress, records: list[StepRecord]
    ) -> Generator[StepRecord, None, Progress]:
        placement = self._placement
        with deferred_signals(impatient=placement.world_size == 1) as stop:
            for record in loop.train(self._inputs.train, self._schedule, progress.step + 1):
                progress = self._assess(record, loop, progress)
                over, interrupted = self._is_over(progress), any(placement.exchange(stop.is_set()))
                saves = over or interrupted or self._should_save(progress)
                records.append(record)
                if placement.rank == 0:
                    folder.log(record, sync=saves)
                try:
                    saver.wait(block=False)
                    if saves:
                        saver.save(self._model, loop.optimizer, progress, last=over or interrupted)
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
            needed = _COPIES_ON_DISK * sum(p.nbytes for p in self._model.parameters() if p.requires_grad)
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
        checkpoint = newest_whole(folder.checkpoints)
        if checkpoint is None:
            logger.warning("%s has no whole checkpoint, so the run starts from the beginning.", folder.path)
            return None
        check_resumable(checkpoint, settings, self._schedule.steps)
        logger.info("Resuming from %s.", checkpoint.path)
        return checkpoint

    def _load(self, checkpoint: Checkpoint | None, scratch_dir: Path) -> Loop:
        model, placement, objective = self._model, self._placement, self._assembly.objective
        self._assembly.load(self._weights, self.mechanics, scratch_dir)
        # Waits for the slowest loader with more patience than training's collectives have.
        placement.exchange(None)
        optimizer = self._optimizer.build(model.named_parameters())

        def try_leaner(loop: Loop, error: Exception, tokens: int) -> bool:
            changed = recover(
                loop, error, tokens, longest_row=self._workload.longest_row, scratch_dir=scratch_dir
            )
            self.mechanics = loop.mechanics
            return changed

        loop = Loop(model, optimizer, objective, placement, self._config, self.mechanics, try_leaner)
        objective.prepare(loop)
        if checkpoint:
            checkpoint.load_weights(model, placement)
            checkpoint.load_optimizer(optimizer)
            placement.exchange(None)
        return loop

    def _assess(self, record: StepRecord, loop: Loop, progress: Progress) -> Progress:
        """Check the step's numbers, and validate if it is due."""
        every = self._config.run_val_every_n_steps
        if self._inputs.val and (
            self._schedule.ends_epoch(record.step) or (every and record.step % every == 0)
        ):
            record.val_loss, figures = loop.validate(self._inputs.val)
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
        return progress.step == self._schedule.steps or progress.validations_since_best >= patience

    def _should_save(self, progress: Progress) -> bool:
        every = self._config.save_every_n_steps
        return (
            self._schedule.ends_epoch(progress.step)
            or (every is not None and progress.step % every == 0)
            or progress.best_step == progress.step
        )

    def _finish(self, loop: Loop, folder: RunFolder, records: list[StepRecord], progress: Progress) -> None:
        placement, inputs = self._placement, self._inputs
        kept = restore_best(loop, folder, progress)
        export(self._model, inputs.tokenizer, self._source, self._config, placement, folder.result)
        further = loop.objective.finish(loop, folder.path)
        summary = {"recipe": self._recipe, "result": str(folder.result)} | further
        summary |= summarise(loop, inputs, self.overview, records, progress, kept)
        if placement.rank == 0:
            folder.write_summary(summary)
        self.summary = placement.exchange(summary)[0]


def _place(recipe: str, config: Config, place: Placer | None) -> Placement:
    device = choose_device(config.device)
    if config.fsdp is None:
        processes = int(os.environ.get("WORLD_SIZE") or os.environ.get("SLURM_STEP_NUM_TASKS") or 1)
        if processes > 1:
            raise refuse_processes(recipe, f"and {processes} were asked for")
        return OneDevice(device)
    if place is None:
        raise InputError(f"{recipe} needs a placement. Pass place=ft_distributed.Sharded.")
    try:
        return place(str(device), sharding=config.fsdp.sharding, cpu_offload=config.fsdp.cpu_offload)
    except ValueError as error:
        raise InputError(str(error)) from None
