"""The one training loop."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor

import ft_memory
import ft_models
from ft_recipes.batches import MicroBatch, count_targets, micro_batches
from ft_recipes.config import Config
from ft_recipes.data import Dataset, Example
from ft_recipes.mechanics import Mechanics
from ft_recipes.objective import Objective
from ft_recipes.placement import Placement
from ft_recipes.schedule import Schedule

logger = logging.getLogger(__name__)

Rows = Sequence[Sequence[Example]]

_VALIDATION_ROWS_AT_ONCE = 256
# Up to here, bf16 gradients lose under 0.3% to ordinary rounding.
_PLAINLY_ADDED_PASSES = 8
# About what each target's own loss is multiplied by in fp16. Every step starts with the first, so that a resume
# has no scale to restore.
_LOSS_SCALES = (4.0, 1 / 4, 1 / 64)


@dataclass
class StepRecord:
    """One line of metrics.jsonl. `loss` is from before the update, `grad_norm` from before clipping."""

    step: int
    loss: float
    lr: float
    grad_norm: float
    tokens: int
    target_tokens: int
    seconds: float
    peak_memory_bytes: int
    val_loss: float | None = None
    figures: dict[str, float] = field(default_factory=dict)
    """What else the recipe measures, such as DPO's reward margin."""

    def as_line(self) -> dict[str, float]:
        measured = {key: value for key, value in asdict(self).items() if value is not None}
        return {key: value for key, value in measured.items() if key != "figures"} | self.figures

    @classmethod
    def from_line(cls, line: dict[str, Any]) -> "StepRecord":
        known = {each.name: line[each.name] for each in fields(cls) if each.name in line}
        return cls(**known, figures={key: value for key, value in line.items() if key not in known})


class _Work(NamedTuple):
    """One step's rows, and this process's share of them."""

    rows: Rows
    examples: list[Example]
    batches: list[MicroBatch]


@dataclass
class Loop:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    objective: Objective
    placement: Placement
    config: Config
    mechanics: Mechanics
    recover: Callable[["Loop", Exception, int], bool] = lambda loop, error, tokens: False
    """Gets a step's error and the tokens of its largest pass, and says whether it changed the loop for another try."""
    _updating: bool = False
    _overflowed: bool = False

    def train(self, data: Dataset, schedule: Schedule, first_step: int) -> Iterator[StepRecord]:
        upcoming = None
        for step in range(first_step, schedule.steps + 1):
            started = time.perf_counter()
            lr = schedule.learning_rate(step)
            for group in self.optimizer.param_groups:
                group["lr"] = lr
            work = upcoming or self._work([data[row] for row in schedule.rows(step)])
            sums = self._step_until_it_fits(work, step)
            if self.mechanics.cuda_graphs and not ft_models.is_replaying(self.model):
                self.mechanics = replace(self.mechanics, cuda_graphs=False)
            # A GPU is still busy with this step. Reading its sums is the only time that the host waits for it.
            if step < schedule.steps:
                upcoming = self._work([data[row] for row in schedule.rows(step + 1)])
            grad_norm, loss, *figures = sums.tolist()
            yield StepRecord(
                *(step, loss, lr, grad_norm),
                tokens=sum(len(example.ids) for example in work.examples),
                target_tokens=count_targets(work.examples),
                peak_memory_bytes=max(
                    self.placement.exchange(ft_memory.peak_memory_bytes(self.placement.device))
                ),
                seconds=time.perf_counter() - started,
                figures=dict(zip(self.objective.figures, figures, strict=True)),
            )

    def _work(self, rows: Rows) -> _Work:
        batches = self.cut(rows, self.mechanics.one_pass_tokens)
        if len(batches) > 1 and self.mechanics.one_pass_tokens > self.mechanics.micro_batch_tokens:
            batches = self.cut(rows, self.mechanics.micro_batch_tokens)
        return _Work(rows, [example for row in rows for example in row], batches)

    def _step_until_it_fits(self, work: _Work, step: int) -> Tensor:
        count = self.objective.count(work.examples)
        while True:
            self._seed(step)
            try:
                return self.update(work.batches, count, step)
            except Exception as error:
                # Weights that have moved cannot be moved back.
                largest = max(len(batch.ids) for batch in work.batches)
                if self._updating or not self.recover(self, error, largest):
                    raise
            self.optimizer.zero_grad()
            work = self._work(work.rows)

    def _seed(self, step: int) -> None:
        """Dropout then depends on the step alone, so a resume has no generator state to restore."""
        seed = np.random.SeedSequence([self.config.seed, step, self.placement.rank])
        torch.manual_seed(int(seed.generate_state(1, np.uint64)[0]))

    def update(self, batches: list[MicroBatch], count: int, step: int) -> Tensor:
        """Take one optimizer step, and return its gradient norm, its loss and the objective's figures."""
        passes = self._passes_in_fp16 if self.mechanics.scales_loss else self._passes
        sums = passes(batches, count, step)
        if not self.mechanics.optimizer_in_bwd:
            if self.config.clip_grad_norm is not None:
                ft_memory.clip_gradients(self.model.parameters(), sums[0], self.config.clip_grad_norm)
            self._updating = True
            self.optimizer.step()
            self.optimizer.zero_grad()
        return sums

    def _passes_in_fp16(self, batches: list[MicroBatch], count: int, step: int) -> Tensor:
        """Repeated until nothing overflows: with lower scales, then in fp32. All processes see the same sums."""
        for each in _LOSS_SCALES:
            scale = each * 2 ** count.bit_length()  # A power of two comes off again without rounding.
            with ft_memory.computing_in(torch.float16):
                sums = self._passes(batches, count, step, scale)
            traced = isinstance(sums, FakeTensor)
            norm_is_finite, loss_is_finite = (True, True) if traced else sums[:2].isfinite().tolist()
            if norm_is_finite and loss_is_finite:
                ft_memory.scale_gradients(self.model.parameters(), 1 / scale)
                return sums
            self.optimizer.zero_grad()
            self._seed(step)
            if not loss_is_finite:  # No scale reaches the forward pass.
                break
        sums = self._passes(batches, count, step)
        if not self._overflowed and sums[:2].isfinite().all():
            self._overflowed = True
            logger.warning(
                "Step %d overflowed in fp16 and was repeated in fp32, as any other such step will be. "
                "If the steps are slow, compute_dtype=fp32 spares them the first try.",
                step,
            )
        return sums

    def _passes(self, batches: list[MicroBatch], count: int, step: int, scale: float = 1) -> Tensor:
        """Forward and backward of each batch. The gradients come out times `scale`; the sums do not."""
        in_backward = self.mechanics.optimizer_in_bwd
        shares, squares = [], []
        self._updating = False
        self.objective.start_step(step)
        for number, batch in enumerate(batches, 1):
            share = self.measure(batch) / count
            with contextlib.ExitStack() as stack:
                if number > _PLAINLY_ADDED_PASSES:
                    stack.enter_context(
                        ft_memory.accumulate_without_bias(self.model.parameters(), f"{step} {number}")
                    )
                if in_backward and number == len(batches):
                    self._updating = True
                    squares = stack.enter_context(ft_memory.step_in_backward(self.optimizer))
                (share[0] * scale).backward()
            shares.append(share.detach())
        if not in_backward:
            squares.append(ft_memory.squared_gradient_norm(self.model.parameters()))
        square = ft_memory.send(torch.stack(squares).sum(), self.placement.device) / self.placement.replicas
        sums = self.placement.sum(torch.cat([square[None], torch.stack(shares).sum(0)]))
        sums[0].sqrt_().div_(scale)
        return sums

    def measure(self, batch: MicroBatch) -> Tensor:
        """The objective's sums, the loss first."""
        return self.objective(self.model, batch).reshape(-1)

    @torch.no_grad()
    def validate(self, data: Dataset) -> tuple[float, dict[str, float]]:
        """The mean loss, and the objective's figures under names that start with `val_`."""
        self.model.eval()
        losses, count = [], 0
        for rows in in_portions(data):
            count += self.objective.count([example for row in rows for example in row])
            losses += self._measure_until_it_fits(rows)
        self.model.train()
        loss, *figures = (total / count for total in self.placement.sum(torch.stack(losses).sum(0)).tolist())
        return loss, {f"val_{name}": mean for name, mean in zip(self.objective.figures, figures, strict=True)}

    def _measure_until_it_fits(self, rows: Rows) -> list[Tensor]:
        """Validation comes before the first step, so it is the first to meet a compiler that fails."""
        while True:
            batches = self.cut(rows, self.mechanics.micro_batch_tokens)
            try:
                return [self.measure(batch) for batch in batches]
            except Exception as error:
                if not self.recover(self, error, max(len(batch.ids) for batch in batches)):
                    raise

    def cut(self, rows: Rows, most_tokens: int) -> list[MicroBatch]:
        """This process's micro-batches, with their ids on its device."""
        groups = rows if self.objective.whole_rows else [[example] for row in rows for example in row]
        if self.objective.rows_apart and self.placement.device.type == "cpu":
            most_tokens = 1
        batches = micro_batches(groups, most_tokens, self.placement.rank, self.placement.world_size)
        return [batch._replace(ids=ft_memory.send(batch.ids, self.placement.device)) for batch in batches]


def in_portions(data: Dataset) -> Iterator[Rows]:
    """All rows, a few hundred at a time."""
    for start in range(0, len(data), _VALIDATION_ROWS_AT_ONCE):
        yield [data[row] for row in range(start, min(start + _VALIDATION_ROWS_AT_ONCE, len(data)))]
