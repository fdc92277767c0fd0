"""AdamW on torch's fused kernel."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ft_memory.operators import operator
from ft_memory.optim.rounding import noise_on, noise_start, round_with

MOMENTS = ("exp_avg", "exp_avg_sq")


class LightOptimizer(torch.optim.Optimizer):
    """An optimizer that does not import torch's compiler, as torch's own do at a cost of 150 MB and seconds."""

    add_param_group = inspect.unwrap(torch.optim.Optimizer.add_param_group)
    zero_grad = inspect.unwrap(torch.optim.Optimizer.zero_grad)


class FusedAdamW(LightOptimizer):
    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers from 0 to below 1, not {betas}")
        if lr < 0 or eps <= 0 or weight_decay < 0:
            raise ValueError("eps must be positive, and lr and weight_decay must not be negative")
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if not weights:
                continue
            states = [self._state_of(weight) for weight in weights]
            steps = [state["step"] for state in states]
            torch._foreach_add_(steps, 1)
            moments = [[state[key] for state in states] for key in MOMENTS]
            _fused_step([weights, [weight.grad for weight in weights], *moments], steps, *_options(group))

    @torch.no_grad()
    def step_in_bf16(self, stand_in: Tensor, weight: Tensor, grad: Tensor, draw: str, offset: int) -> None:
        """Step a bf16 `weight` with the state of `stand_in`. Its moments are bf16 too, which halves their memory.

        All three are rounded stochastically, as by `round_into` with `draw` and `offset`.
        """
        state = self._state_of(stand_in, weight)
        state["step"] += 1
        starts = [noise_start(each, offset) for each in (draw, *(f"{draw} {key}" for key in MOMENTS))]
        held, options = [weight, *(state[key] for key in MOMENTS)], _options(self.param_groups[0])
        _in_bf16(held, grad.contiguous(), state["step"], noise_on(weight.device), starts, *options)
        torch.autograd.graph.increment_version(weight)  # A kernel writes it without torch's knowing.

    def _state_of(self, weight: Tensor, like: Tensor | None = None) -> dict[str, Tensor]:
        state = self.state[weight]
        if "step" not in state:
            state["step"] = weight.new_zeros((), dtype=torch.float32)
        if MOMENTS[0] not in state:
            state |= {key: torch.zeros_like(weight if like is None else like) for key in MOMENTS}
        return state


def _options(group: dict[str, Any]) -> tuple[float, ...]:
    return group["lr"], *group["betas"], group["eps"], group["weight_decay"]


def _fused_step(lists: list[list[Tensor]], steps: list[Tensor], *options: float) -> None:
    """`lists` are the weights, their gradients and their two moments."""
    named = dict(zip(("lr", "beta1", "beta2", "eps", "weight_decay"), options, strict=True))
    torch._fused_adamw_(*lists, [], steps, **named, amsgrad=False, maximize=False)  # type: ignore[call-overload]


def _step_widened(
    held: list[Tensor], grad: Tensor, step: Tensor, noise: Tensor, starts: list[int], *options: float
) -> None:
    weight, *moments = wide = [each.float() for each in held]
    _fused_step([[each] for each in (weight, grad.float(), *moments)], [step], *options)
    for target, values, start in zip(held, wide, starts, strict=True):
        round_with(target, values, noise, start)


_in_bf16 = operator(
    "adamw_in_bf16(Tensor(a!)[] held, Tensor grad, Tensor step, Tensor noise, int[] starts,"
    " float lr, float beta1, float beta2, float eps, float weight_decay) -> ()",
    _step_widened,
)
