"""The output head and cross-entropy as one step, which never holds all logits."""

import dataclasses
import functools

import torch
from torch import Tensor

from ft_memory import online_softmax
from ft_memory.chunked_head import ChunkedLoss, FrozenHead, on_fp32_logits, select, target_rows
from ft_memory.operators import operator

_IGNORED = -100


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor | None,
    targets: Tensor,
    *,
    softcap: float | None = None,
    head_rows: tuple[Tensor, Tensor] | None = None,
    ignore_index: int = -100,
    chunk_tokens: int | None = None,
    compile: bool = False,
    fixed_shapes: bool = False,
) -> Tensor:
    """The summed cross-entropy of `hidden @ weight.T` against `targets`, in fp32.

    `targets` has one entry per hidden state and is already shifted. Ignored positions cost nothing, and
    logits exist for `chunk_tokens` positions at a time. Leave `targets` on the CPU to spare a GPU the wait.
    If `weight` is None, `hidden` already holds the logits. A `softcap` of c turns a logit z into c tanh(z / c).
    `head_rows=(ids, values)` replaces those rows of a frozen `weight` with `values`, which get a gradient.
    With `fixed_shapes`, as a CUDA graph needs, ignored positions are computed too and `targets` is on the device.
    """
    weight, frozen = _trained_part(weight, head_rows)
    if fixed_shapes:
        wanted = targets.where(targets != ignore_index, _IGNORED).reshape(-1, 1)
        loss = dataclasses.replace(_loss(wanted, softcap, chunk_tokens, compile, frozen), walk=None)
        return loss.summed(
            hidden.flatten(0, -2).clone() if weight is None else hidden.flatten(0, -2), weight
        )[0]
    rows, wanted = target_rows(hidden, targets, ignore_index)
    return _loss(wanted, softcap, chunk_tokens, compile, frozen).summed(select(hidden, rows), weight)[0]


def linear_log_probs(
    hidden: Tensor,
    weight: Tensor | None,
    targets: Tensor,
    *,
    softcap: float | None = None,
    head_rows: tuple[Tensor, Tensor] | None = None,
    ignore_index: int = -100,
    chunk_tokens: int | None = None,
    compile: bool = False,
) -> Tensor:
    """Each target's log-probability in fp32, and zero where it is ignored. See `linear_cross_entropy`."""
    rows, wanted = target_rows(hidden, targets, ignore_index)
    weight, frozen = _trained_part(weight, head_rows)
    losses = _loss(wanted, softcap, chunk_tokens, compile, frozen).each(select(hidden, rows), weight)
    return losses.new_zeros(targets.numel()).index_copy(0, rows, -losses).reshape(targets.shape)


def _trained_part(
    weight: Tensor | None, head_rows: tuple[Tensor, Tensor] | None
) -> tuple[Tensor | None, FrozenHead | None]:
    if head_rows is None:
        return weight, None
    if weight is None or weight.requires_grad:
        raise ValueError("head_rows needs a frozen weight, whose rows they stand in for.")
    return head_rows[1], FrozenHead(weight, head_rows[0])


def _loss(
    targets: Tensor, softcap: float | None, chunk_tokens: int | None, compile: bool, frozen: FrozenHead | None
) -> ChunkedLoss:
    return ChunkedLoss(
        cross_entropy_,
        lambda rows: (targets[rows].clone(),),
        softcap,
        chunk_tokens,
        compile,
        frozen=frozen,
        fused=_fused,
        walk=online_softmax.losses,
    )


def cross_entropy_(logits: Tensor, targets: Tensor) -> Tensor:
    """Return each position's loss, as a column like `targets`, and overwrite the logits with its gradient."""
    counts = targets != _IGNORED
    targets = targets * counts
    logits.sub_(logits.amax(1, keepdim=True))
    chosen = logits.gather(1, targets)
    total = logits.exp_().sum(1, keepdim=True)
    logits.mul_(counts / total).scatter_add_(1, targets, -counts.to(logits.dtype))
    return (total.log() - chosen) * counts


_fused = operator(
    "cross_entropy(Tensor(a!) logits, float? softcap, Tensor targets) -> Tensor",
    functools.partial(on_fp32_logits, cross_entropy_),
    lambda logits, _, targets: logits.new_empty(targets.shape, dtype=torch.float32),
)
