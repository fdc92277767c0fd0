"""The output head and cross-entropy as one step, which never holds all logits."""

import torch
from torch import Tensor

from ft_memory import online_softmax
from ft_memory.chunked_head import ChunkedLoss, FrozenHead, select, target_rows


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
) -> Tensor:
    """The summed cross-entropy of `hidden @ weight.T` against `targets`, in fp32.

    `targets` has one entry per hidden state and is already shifted. Ignored positions cost nothing, and
    logits exist for `chunk_tokens` positions at a time. Leave `targets` on the CPU to spare a GPU the wait.
    If `weight` is None, `hidden` already holds the logits. A `softcap` of c turns a logit z into c tanh(z / c).
    `head_rows=(ids, values)` replaces those rows of a frozen `weight` with `values`, which get a gradient.
    """
    rows, wanted = target_rows(hidden, targets, ignore_index)
    weight, frozen = _trained_part(weight, head_rows)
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
        walk=online_softmax.losses,
    )


def cross_entropy_(logits: Tensor, targets: Tensor) -> Tensor:
    """Return each position's loss, as a column like `targets`, and overwrite the logits with its gradient."""
    logits.sub_(logits.amax(1, keepdim=True))
    chosen = logits.gather(1, targets)
    total = logits.exp_().sum(1, keepdim=True)
    logits.div_(total).scatter_add_(1, targets, torch.full_like(chosen, -1))
    return total.log() - chosen
