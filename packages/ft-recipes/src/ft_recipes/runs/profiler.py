"""The `profiler` section: a torch.profiler trace of chosen steps of an ordinary run."""

import logging
from collections.abc import Generator, Iterator
from pathlib import Path

import torch

from ft_recipes.errors import InputError
from ft_recipes.machine.placement import Placement
from ft_recipes.settings.schema import ProfilerConfig
from ft_recipes.training.record import StepRecord

logger = logging.getLogger(__name__)


def check_traced_steps(profiler: ProfilerConfig | None, steps: int) -> None:
    if profiler and profiler.start_step > steps:
        raise InputError(
            f"profiler.start_step={profiler.start_step}, but the run ends after step {steps}. "
            "Lower it, or set profiler=null."
        )


def traced(
    records: Iterator[StepRecord],
    profiler: ProfilerConfig | None,
    folder: Path,
    placement: Placement,
    *,
    first_step: int = 1,
) -> Generator[StepRecord, None, None]:
    """Pass the records on, and trace the chosen steps. Close it, so that a run that ends early keeps its trace."""
    if profiler is None:
        yield from records
        return
    chosen = range(profiler.start_step, profiler.start_step + profiler.steps)
    trace: _Trace | None = None
    step = first_step
    try:
        while True:
            if step in chosen and trace is None:
                trace = _Trace(folder, placement)
            record = trace.take(records, step) if trace else next(records, None)
            if record is None:
                return
            step += 1
            if trace and step not in chosen:
                whole, trace = trace, None
                whole.write()
            yield record
    finally:
        if trace:
            trace.write()
        if earlier := range(chosen.start, min(chosen.stop, first_step)):
            logger.warning("profiler: the run resumed after %s, so has no new trace there.", _span(earlier))
        if later := range(max(chosen.start, step), chosen.stop):
            logger.warning("profiler: the run ended before %s, so has no trace there.", _span(later))


class _Trace:
    def __init__(self, folder: Path, placement: Placement) -> None:
        self._folder, self._rank = folder, placement.rank
        self._steps: list[int] = []
        kinds = {"CPU", placement.device.type.upper()}
        activities = [each for each in torch.profiler.supported_activities() if each.name in kinds]
        self._profile = torch.profiler.profile(activities=activities, record_shapes=True, profile_memory=True)
        self._profile.start()

    def take(self, records: Iterator[StepRecord], step: int) -> StepRecord | None:
        with torch.profiler.record_function(f"step {step}"):
            record = next(records, None)
        if record is not None:
            self._steps.append(step)
        return record

    def write(self) -> None:
        self._profile.stop()
        if not self._steps:
            return
        path = self._folder / f"steps-{self._steps[0]}-{self._steps[-1]}-rank{self._rank}.pt.trace.json"
        # A trace is not worth the run.
        try:
            self._folder.mkdir(exist_ok=True)
            self._profile.export_chrome_trace(str(path))
            path.stat()  # torch only logs its failure to write.
        except (OSError, RuntimeError) as error:
            logger.warning("profiler: %s could not be written: %s", path, error)
        else:
            logger.info("Wrote the trace %s.", path)


def _span(steps: range) -> str:
    return f"step {steps[0]}" if len(steps) == 1 else f"steps {steps[0]} to {steps[-1]}"
