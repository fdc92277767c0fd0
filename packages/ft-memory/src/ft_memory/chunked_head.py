"""The output head and a loss, a chunk of positions at a time: the loop behind every fused loss."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ft_memory import tiled_matmul
from ft_memory.compiling import compiled
from ft_memory.fake_tensors import loop_rounds
from ft_memory.transfer import send

# Each chunk reads the whole head twice, so with fewer tokens than this the matmuls wait for memory.
# A wide model gets larger chunks, because their logits are small beside its other tensors.
_CPU_CHUNK_TOKENS, _WIDE_CPU_CHUNK_TOKENS, _WIDE = 160, 320, 1536
_ACCELERATOR_CHUNK_TOKENS = _WALKED_CHUNK_TOKENS = 1024


def target_rows(hidden: Tensor, targets: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """The positions that have a target, and those targets as a column, both on `hidden`'s device."""
    if hidden.shape[:-1] != targets.shape:
        raise ValueError(f"hidden is {tuple(hidden.shape)}, so targets must be {tuple(hidden.shape[:-1])}.")
    targets = targets.flatten()
    rows = (targets != ignore_index).nonzero().flatten()
    return send(rows, hidden.device), send(targets[rows, None].long(), hidden.device)


def select(hidden: Tensor, rows: Tensor) -> Tensor:
    """A copy of these rows of `hidden`, which the loop may overwrite."""
    return hidden.reshape(-1, hidden.shape[-1]).index_select(0, rows)


class FrozenHead(NamedTuple):
    """A head of which only the rows `ids` train. The `weight` that is passed with it holds just those rows."""

    table: Tensor
    ids: Tensor


class Logits:
    """Computes the logits of a slice of positions, always into the same buffer.

    If `weight` is None, `hidden` already holds the logits.
    """

    def __init__(self, hidden: Tensor, weight: Tensor | None, frozen: FrozenHead | None = None) -> None:
        self._hidden, self._weight = hidden, frozen.table if frozen else weight
        self._own = (frozen.ids, weight) if frozen and weight is not None else None
        self._buffer: Tensor | None = None

    def __getitem__(self, rows: slice) -> Tensor:
        chunk = self._hidden[rows]
        if self._weight is not None:
            if self._buffer is None:
                self._buffer = chunk.new_empty(len(chunk), len(self._weight))
            chunk = tiled_matmul.project(chunk, self._weight, out=self._buffer[: len(chunk)])
        if self._own:
            chunk.index_copy_(1, self._own[0], tiled_matmul.project(self._hidden[rows], self._own[1]))
        # Detached so that torch.compile does not see a view, for which it would compile another graph.
        return chunk.detach()


@dataclass(frozen=True)
class ChunkedLoss:
    """A loss over the head's logits, computed a chunk of positions at a time.

    `body(logits, *arguments(rows))` gets a chunk's fp32 logits and returns `columns` values for each position,
    of which the first is the loss. It overwrites the logits with the loss's gradient.

    `fused(logits, softcap, *arguments(rows))` is an optional operator that does what `on_fp32_logits` does with
    `body`, and for which a kernel needs no fp32 copy.

    `walk(hidden, weight, *arguments(rows), gradient)` is an optional faster route for a plain, frozen head on a
    CPU in fp32. It returns the same values without making a position's logits whole, and writes the gradient of
    the hidden states to `gradient`, unless that is None.
    """

    body: Callable[..., Tensor]
    arguments: Callable[[slice], tuple[Any, ...]]
    softcap: float | None
    chunk_tokens: int | None
    compile: bool
    columns: int = 1
    frozen: FrozenHead | None = None
    fused: Callable[..., Tensor] | None = None
    walk: Callable[..., Tensor] | None = None

    def __post_init__(self) -> None:
        if self.chunk_tokens is not None and self.chunk_tokens < 1:
            raise ValueError(f"chunk_tokens must be at least 1, not {self.chunk_tokens}.")
        if self.softcap is not None and not self.softcap > 0:
            raise ValueError(f"softcap must be positive or None, not {self.softcap}.")

    def summed(self, hidden: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor]:
        """The sum of the loss, and without gradients the sums of the other columns."""
        return _Summed.apply(hidden, _detached_without_grad(weight), self)

    def each(self, hidden: Tensor, weight: Tensor | None) -> Tensor:
        """Each position's loss."""
        return _Each.apply(hidden, _detached_without_grad(weight), self)

    def sweep(
        self,
        hidden: Tensor,
        weight: Tensor | None,
        wants_hidden: bool,
        wants_weight: bool,
        row_factors: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The values, and the gradients of the sum of the losses, each times its entry in `row_factors`."""
        tokens = len(hidden)
        values = hidden.new_empty((tokens, self.columns), dtype=torch.float32)
        grad_hidden = grad_weight = None
        if wants_hidden:
            grad_hidden = hidden.detach() if weight is None else torch.empty_like(hidden)
        if wants_weight and weight is not None:
            grad_weight = (weight.new_empty if tokens else weight.new_zeros)(weight.shape)
        step = self._step()
        chunks = Logits(hidden, weight, self.frozen)
        special = wants_weight or row_factors is not None or self.softcap or self.frozen or self.compile
        walkable = weight is not None and not special and hidden.is_cpu and hidden.dtype == torch.float32
        walk = self.walk if walkable else None
        with torch.autocast(hidden.device.type, enabled=False):
            for rows in loop_rounds(self._runs(hidden, walked=walk is not None), hidden):
                if walk:
                    gradient = None if grad_hidden is None else grad_hidden[rows]
                    values[rows] = walk(hidden[rows], weight, *self.arguments(rows), gradient)
                    continue
                logits = chunks[rows]
                values[rows] = step(logits, self.softcap, *self.arguments(rows))
                if row_factors is not None:
                    logits.mul_(row_factors[rows, None])
                if self.frozen:
                    rest, logits = logits, logits.index_select(1, self.frozen.ids)
                    rest.index_fill_(1, self.frozen.ids, 0)
                if grad_hidden is not None and weight is not None:
                    grad_hidden[rows] = tiled_matmul.input_gradient(logits, weight)
                    if self.frozen:
                        grad_hidden[rows] += tiled_matmul.input_gradient(rest, self.frozen.table)
                if grad_weight is not None:
                    tiled_matmul.weight_gradient(logits, hidden[rows], grad_weight, add=rows.start > 0)
        return values, grad_hidden, grad_weight

    def _step(self) -> Callable[..., Tensor]:
        if self.compile:
            return functools.partial(compiled(on_fp32_logits), self.body)
        return self.fused or functools.partial(on_fp32_logits, self.body)

    def _runs(self, hidden: Tensor, walked: bool) -> list[slice]:
        whole_logits = _WIDE_CPU_CHUNK_TOKENS if hidden.shape[1] >= _WIDE else _CPU_CHUNK_TOKENS
        on_cpu = _WALKED_CHUNK_TOKENS if walked else whole_logits
        most = self.chunk_tokens or (on_cpu if hidden.is_cpu else _ACCELERATOR_CHUNK_TOKENS)
        # Equal chunks: a short last one would pay for reading the head and do little with it.
        chunks = max(1, -(len(hidden) // -most))
        size = max(1, -(len(hidden) // -chunks))
        return [slice(start, start + size) for start in range(0, len(hidden), size)]


def _detached_without_grad(weight: Tensor | None) -> Tensor | None:
    # A Function is told that a parameter needs its gradient even under no_grad.
    return weight if weight is None or torch.is_grad_enabled() else weight.detach()


def on_fp32_logits(
    body: Callable[..., Tensor], logits: Tensor, softcap: float | None, *arguments: Any
) -> Tensor:
    """`body` of the capped logits. They are overwritten with the gradient, in their own dtype."""
    wide = logits.float()
    if softcap is None:
        values = body(wide, *arguments)
    else:
        slope = wide.div_(softcap).tanh_().square().neg_().add_(1)
        values = body(wide.mul_(softcap), *arguments)
        wide.mul_(slope)
    if wide is not logits:
        logits.copy_(wide)
    return values


def _hand_over(ctx: Any) -> list[Tensor | None]:
    if ctx.gradients is None:
        raise RuntimeError("A fused loss hands over its gradients, so backward can run only once.")
    gradients, ctx.gradients = ctx.gradients, None
    return gradients


class _Summed(torch.autograd.Function):
    """The summed loss. Its gradients are computed in the forward pass, while each chunk's logits exist."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor | None, loss: ChunkedLoss) -> tuple[Tensor, Tensor]:
        values, *ctx.gradients = loss.sweep(hidden, weight, *ctx.needs_input_grad[:2])
        others = values[:, 1:].sum(0)
        ctx.mark_non_differentiable(others)
        return values[:, 0].sum(), others

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if gradient is None else gradient.mul_(grad) for gradient in _hand_over(ctx)), None


class _Each(torch.autograd.Function):
    """A loss for each position. The hidden states' gradient is computed in forward and scaled in backward.

    The gradient of a head that trains is a sum over positions, so for it backward recomputes the logits.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor | None, loss: ChunkedLoss) -> Tensor:
        wants_hidden, wants_weight = ctx.needs_input_grad[:2]
        values, *ctx.gradients = loss.sweep(hidden, weight, wants_hidden and not wants_weight, False)
        if wants_weight:
            ctx.loss = loss
            ctx.save_for_backward(hidden, weight)
        return values[:, 0].clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.needs_input_grad[1]:
            return *ctx.loss.sweep(*ctx.saved_tensors, ctx.needs_input_grad[0], True, grad)[1:], None
        grad_hidden, _ = _hand_over(ctx)
        return None if grad_hidden is None else grad_hidden.mul_(grad[:, None]), None, None
