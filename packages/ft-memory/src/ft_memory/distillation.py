"""Two output heads and a distillation loss as one step, which holds neither model's logits."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ft_memory.chunked_head import ChunkedLoss, Logits, select, target_rows
from ft_memory.cross_entropy import cross_entropy_


class DistillationSums(NamedTuple):
    """Sums over the targets, in fp32. Only `loss` has a gradient; `kl` is not scaled by the temperature."""

    loss: Tensor
    kl: Tensor
    cross_entropy: Tensor


def linear_distillation(
    hidden: Tensor,
    weight: Tensor | None,
    teacher_hidden: Tensor,
    teacher_weight: Tensor | None,
    targets: Tensor,
    *,
    divergence: Literal["forward", "reverse"] = "forward",
    temperature: float = 1.0,
    ratio: float = 0.5,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    vocab_size: int | None = None,
    ignore_index: int = -100,
    chunk_tokens: int | None = None,
    compile: bool = False,
) -> DistillationSums:
    """`ratio * temperature**2 * KL + (1 - ratio) * cross-entropy` where there is a target.

    "forward" is KL(teacher || student) and "reverse" is KL(student || teacher), with both models' logits
    divided by `temperature`. It covers the first `vocab_size` tokens, for heads padded to different sizes.
    The teacher gets no gradient. The other arguments are those of `linear_cross_entropy`.
    """
    if divergence not in ("forward", "reverse"):
        raise ValueError(f"divergence must be 'forward' or 'reverse', not {divergence!r}.")
    if not (temperature > 0 and 0 <= ratio <= 1):
        raise ValueError(f"Expected temperature > 0 and 0 <= ratio <= 1; got {temperature} and {ratio}.")
    if teacher_hidden.shape[:-1] != hidden.shape[:-1]:
        raise ValueError(
            f"hidden is {tuple(hidden.shape)} and teacher_hidden {tuple(teacher_hidden.shape)}. "
            "Run both models on the same tokens."
        )
    sizes = _head_size(hidden, weight), _head_size(teacher_hidden, teacher_weight)
    if not (sizes[0] == sizes[1] if vocab_size is None else 0 < vocab_size <= min(sizes)):
        raise ValueError(
            f"The student has {sizes[0]} logits and the teacher {sizes[1]}. "
            "Pass the number of tokens that they share as vocab_size."
        )
    rows, wanted = target_rows(hidden, targets, ignore_index)
    teacher = Logits(select(teacher_hidden.detach(), rows), teacher_weight)
    settings = teacher_softcap, vocab_size or sizes[0], divergence == "reverse", temperature, ratio
    fused = ChunkedLoss(
        _distillation_,
        lambda run: (teacher[run], wanted[run].clone(), *settings),
        *(softcap, chunk_tokens, compile),
        columns=3,
    )
    loss, (kl, cross_entropy) = fused.summed(select(hidden, rows), weight)
    return DistillationSums(loss, kl, cross_entropy)


def _head_size(hidden: Tensor, weight: Tensor | None) -> int:
    return hidden.shape[-1] if weight is None else len(weight)


def _distillation_(
    logits: Tensor,
    teacher_logits: Tensor,
    targets: Tensor,
    teacher_softcap: float | None,
    vocab_size: int,
    reverse: bool,
    temperature: float,
    ratio: float,
) -> Tensor:
    """Return each position's loss, KL and cross-entropy, and overwrite `logits` with the loss's gradient."""
    teacher = teacher_logits[:, :vocab_size].float()
    if teacher_softcap is not None:
        teacher.div_(teacher_softcap).tanh_().mul_(teacher_softcap)
    student = logits[:, :vocab_size] / temperature
    teacher.div_(temperature)
    (p, log_p), (q, log_q) = _softmax_(teacher), _softmax_(student)
    if reverse:
        terms = log_q.sub_(log_p).mul_(q)
        kl = terms.sum(1, keepdim=True)
        gradient = terms.addcmul_(q, kl, value=-1)
    else:
        kl = log_p.sub_(log_q).mul_(p).sum(1, keepdim=True)
        gradient = q.sub_(p)
    cross_entropy = cross_entropy_(logits, targets)
    logits.mul_(1 - ratio)[:, :vocab_size].add_(gradient.mul_(ratio * temperature))
    return torch.cat([ratio * temperature**2 * kl + (1 - ratio) * cross_entropy, kl, cross_entropy], 1)


def _softmax_(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The probabilities, and their logarithms in the place of `logits`."""
    unscaled = logits.sub_(logits.amax(1, keepdim=True)).exp()
    total = unscaled.sum(1, keepdim=True)
    return unscaled.div_(total), logits.sub_(total.log())
