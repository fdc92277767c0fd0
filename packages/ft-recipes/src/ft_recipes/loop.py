"""The one training loop."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

import ft_memory
from ft_recipes.batches import MicroBatch, count_targets, micro_batches
from ft_recipes.config import Config
from ft_recipes.data import Dataset, Example
from ft_recipes.mechanics import Mechanics
from ft_recipes.objective import Objective
from ft_recipes.placement import Placement
from ft_recipes.schedule import Schedule

_VALIDATION_ROWS_AT_ONCE = 256
# Up to here, bf16 gradients lose under 0.3% to ordinary rounding.
_PLAINLY_ADDED_PASSES = 8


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


@dataclass(frozen=True)
class Loop:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    objective: Objective
    placement: Placement
    config: Config
    mechanics: Mechanics

    def train(self, data: Dataset, schedule: Schedule, first_step: int) -> Iterator[StepRecord]:
        for step in range(first_step, schedule.steps + 1):
            started = time.perf_counter()
            # Dropout then depends on the step alone, so a resume has no generator state to restore.
            seed = np.random.SeedSequence([self.config.seed, step, self.placement.rank])
            torch.manual_seed(int(seed.generate_state(1, np.uint64)[0]))
            lr = schedule.learning_rate(step)
            for group in self.optimizer.param_groups:
                group["lr"] = lr

            examples = [example for row in schedule.rows(step) for example in data[row]]
            targets = count_targets(examples)
            batches = self._cut(examples, self.mechanics.one_pass_tokens)
            if len(batches) > 1:
                batches = self._cut(examples, self.mechanics.micro_batch_tokens)
            loss, grad_norm = self._update(batches, targets, step).tolist()

            tokens = sum(len(example.ids) for example in examples)
            peak = max(self.placement.exchange(ft_memory.peak_memory_bytes(self.placement.device)))
            yield StepRecord(step, loss, lr, grad_norm, tokens, targets, time.perf_counter() - started, peak)

    def _update(self, batches: list[MicroBatch], targets: int, step: int) -> Tensor:
        """Take one optimizer step, and return its loss and gradient norm."""
        in_backward = self.mechanics.optimizer_in_bwd
        shares, squares = [], []
        for number, batch in enumerate(batches, 1):
            share = self.objective(self.model, batch) / targets
            with contextlib.ExitStack() as stack:
                if number > _PLAINLY_ADDED_PASSES:
                    stack.enter_context(
                        ft_memory.accumulate_without_bias(self.model.parameters(), f"{step} {number}")
                    )
                if in_backward and number == len(batches):
                    squares = stack.enter_context(ft_memory.step_in_backward(self.optimizer))
                share.backward()
            shares.append(share.detach())
        if not in_backward:
            squares.append(ft_memory.squared_gradient_norm(self.model.parameters()))
        square = torch.stack(squares).sum().to(self.placement.device) / self.placement.replicas
        loss, square = self.placement.sum(torch.stack([torch.stack(shares).sum(), square]))
        if not in_backward:
            if self.config.clip_grad_norm is not None:
                ft_memory.clip_gradients(self.model.parameters(), square.sqrt(), self.config.clip_grad_norm)
            self.optimizer.step()
            self.optimizer.zero_grad()
        return torch.stack([loss, square.sqrt()])

    @torch.no_grad()
    def validate(self, data: Dataset) -> float:
        """The mean loss of a target token."""
        self.model.eval()
        most_tokens = self.mechanics.micro_batch_tokens
        losses = []
        for start in range(0, len(data), _VALIDATION_ROWS_AT_ONCE):
            rows = range(start, min(start + _VALIDATION_ROWS_AT_ONCE, len(data)))
            examples = [example for row in rows for example in data[row]]
            losses += [self.objective(self.model, batch) for batch in self._cut(examples, most_tokens)]
        self.model.train()
        return self.placement.sum(torch.stack(losses).sum()).item() / data.target_tokens

    def _cut(self, examples: Sequence[Example], most_tokens: int) -> list[MicroBatch]:
        return micro_batches(examples, most_tokens, self.placement.rank, self.placement.world_size)
