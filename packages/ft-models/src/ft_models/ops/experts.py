"""Running tokens through the SwiGLU experts that a router chose for them."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def routed_experts(
    hidden: Tensor, shares: Tensor, chosen: Tensor, stored: Sequence[Tensor], decoder: str | None
) -> Tensor:
    """Each token's sum of the outputs of its `chosen` experts, weighted by `shares`.

    `stored` is the tensors of the gate-up stack, then equally many of the down stack. If those are quantised,
    `decoder` names the operator that decodes one matrix.
    """
    return _Routed.apply(hidden, shares, chosen, decoder, *stored)


class _Routed(torch.autograd.Function):
    """An expert that no token chose gets a zero gradient, so collectives never depend on the data."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, shares: Tensor, chosen: Tensor, decoder: str | None, *stored: Tensor
    ) -> Tensor:
        output, projected = torch.ops.ft_models.experts(hidden, shares, chosen, *_halves(stored), decoder)
        ctx.save_for_backward(hidden, shares, chosen, projected, *stored)
        ctx.decoder = decoder
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, shares, chosen, projected, *stored = ctx.saved_tensors
        trains = any(ctx.needs_input_grad[4:])
        grad_hidden, grad_shares, *grad_stacks = torch.ops.ft_models.experts_backward(
            grad, projected, hidden, shares, chosen, *_halves(stored), ctx.decoder, trains
        )
        return grad_hidden, grad_shares, None, None, *(grad_stacks if trains else [None] * len(stored))


def _halves(stored: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    return list(stored[: len(stored) // 2]), list(stored[len(stored) // 2 :])


def _assignments(chosen: Tensor) -> Iterator[tuple[int, slice, Tensor, Tensor]]:
    """For each expert in use: its run of the choices sorted by expert, their flat indices, and their tokens."""
    experts, choices = chosen.flatten().sort(stable=True)
    tokens, start = choices // chosen.shape[1], 0
    used, counts = experts.unique_consecutive(return_counts=True)
    for expert, count in zip(used.tolist(), counts.tolist(), strict=True):
        run = slice(start, start + count)
        yield expert, run, choices[run], tokens[run]
        start += count


def _matrix(
    stack: list[Tensor], expert: int, columns: int, dtype: torch.dtype, decoder: str | None
) -> Tensor:
    if decoder is None:
        return stack[0][expert].to(dtype)
    namespace, _, name = decoder.partition("::")
    return getattr(getattr(torch.ops, namespace), name)([part[expert] for part in stack], columns, dtype)


# Operators, so that compilers and memory traces meet no shape that depends on the routing.
def _forward(
    hidden: Tensor,
    shares: Tensor,
    chosen: Tensor,
    gate_up: list[Tensor],
    down: list[Tensor],
    decoder: str | None,
) -> tuple[Tensor, Tensor]:
    """The mixture's output, and the gate and up projections of each choice."""
    dtype, width, inner = hidden.dtype, hidden.shape[1], gate_up[0].shape[1] // 2
    output = hidden.new_zeros(hidden.shape, dtype=torch.float32)
    projected = hidden.new_empty(chosen.numel(), 2 * inner)
    for expert, run, choices, tokens in _assignments(chosen):
        torch.mm(hidden[tokens], _matrix(gate_up, expert, width, dtype, decoder).T, out=projected[run])
        gate, up = projected[run].chunk(2, 1)
        result = F.silu(gate).mul_(up) @ _matrix(down, expert, inner, dtype, decoder).T
        output.index_add_(0, tokens, result * shares.flatten()[choices, None])
    return output.to(dtype), projected


def _backward(
    grad: Tensor,
    projected: Tensor,
    hidden: Tensor,
    shares: Tensor,
    chosen: Tensor,
    gate_up: list[Tensor],
    down: list[Tensor],
    decoder: str | None,
    trains: bool,
) -> tuple[Tensor, ...]:
    dtype, width, inner = hidden.dtype, hidden.shape[1], gate_up[0].shape[1] // 2
    grad_hidden, grad_shares = (
        hidden.new_zeros(hidden.shape, dtype=torch.float32),
        shares.new_empty(shares.shape),
    )
    grad_gate_up, grad_down = (x.new_zeros(x.shape if trains else 0) for x in (gate_up[0], down[0]))
    for expert, run, choices, tokens in _assignments(chosen):
        gate, up = projected[run].chunk(2, 1)
        share, grad_rows, opened = shares.flatten()[choices, None], grad[tokens], F.silu(gate)
        activated = opened * up
        grad_activated = grad_rows @ _matrix(down, expert, inner, dtype, decoder)
        grad_shares.view(-1)[choices] = (grad_activated.float() * activated).sum(1)
        grad_activated.mul_(share)
        grad_gate = torch.ops.aten.silu_backward(grad_activated, gate).mul_(up)
        grad_projected = torch.cat([grad_gate, opened.mul_(grad_activated)], 1)
        grad_hidden.index_add_(
            0, tokens, (grad_projected @ _matrix(gate_up, expert, width, dtype, decoder)).float()
        )
        if trains:
            grad_gate_up[expert] = grad_projected.T @ hidden[tokens]
            grad_down[expert] = grad_rows.T @ activated.mul_(share)
    return grad_hidden.to(dtype), grad_shares, grad_gate_up, grad_down


def _forward_shapes(
    hidden: Tensor, shares: Tensor, chosen: Tensor, gate_up: list[Tensor], *_: Any
) -> tuple[Tensor, Tensor]:
    return hidden.new_empty(hidden.shape), hidden.new_empty(chosen.numel(), gate_up[0].shape[1])


def _backward_shapes(grad: Tensor, projected: Tensor, hidden: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    shares, _, gate_up, down, _, trains = rest
    stacks = (x.new_empty(x.shape if trains else 0) for x in (gate_up[0], down[0]))
    return hidden.new_empty(hidden.shape), shares.new_empty(shares.shape), *stacks


_library = torch.library.Library("ft_models", "FRAGMENT")
_INPUTS = "Tensor hidden, Tensor shares, Tensor chosen, Tensor[] gate_up, Tensor[] down, str? decoder"
_library.define(f"experts({_INPUTS}) -> (Tensor, Tensor)")
_library.define(
    f"experts_backward(Tensor grad, Tensor projected, {_INPUTS}, bool trains) -> (Tensor, Tensor, Tensor, Tensor)"
)
_library.impl("experts", _forward, "CompositeExplicitAutograd")
_library.impl("experts_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("ft_models::experts", _forward_shapes, lib=_library)
torch.library.register_fake("ft_models::experts_backward", _backward_shapes, lib=_library)
