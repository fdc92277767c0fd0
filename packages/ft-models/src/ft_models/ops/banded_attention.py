"""One document's causal attention with a window or a soft cap, in plain operations on any device.

Scores are computed for a band of queries at a time, against only the keys that they see, and recomputed in
backward. Streams are (1, heads, tokens, head_dim), as in torch's fused kernels.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

_CPU_SCORES, _ACCELERATOR_SCORES = 2**21, 2**24
# With fewer queries the matmuls wait for memory.
_FEWEST_QUERIES = 32
# Backward holds a band's weights and their gradients in fp32, while it makes the next band's.
_BYTES_PER_SCORE = 20


def forward(
    streams: Sequence[Tensor], window: int, scale: float | None, softcap: float | None
) -> tuple[Tensor, Tensor]:
    """The output and the logarithm of each softmax's denominator, from query, key and value."""
    query, key, value = streams
    output, log_sum = query.new_empty(query.shape), query.new_empty(query.shape[:3], dtype=torch.float32)
    scale, groups = scale or query.shape[-1] ** -0.5, key.shape[1]
    for rows, seen, hidden in _bands(query, window):
        scores = _scores(_grouped(query, rows, groups), key[0, :, seen], scale, softcap)
        scores = scores.view(-1, *hidden.shape).masked_fill_(hidden, -torch.inf)
        largest = scores.amax(-1, keepdim=True)
        total = scores.sub_(largest).exp_().sum(-1, keepdim=True)
        weights = scores.div_(total).view(groups, -1, hidden.shape[1]).to(value.dtype)
        output[0, :, rows] = (weights @ value[0, :, seen]).view(len(scores), len(hidden), -1)
        log_sum[0, :, rows] = (largest + total.log()).squeeze(-1)
    return output, log_sum


def backward(
    streams: Sequence[Tensor], window: int, scale: float | None, softcap: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of query, key and value, from the output's gradient and all that `forward` took and gave."""
    grad, query, key, value, output, log_sum = streams
    grad_query = query.new_empty(query.shape)
    grad_key, grad_value = (x.new_zeros(x.shape, dtype=torch.float32) for x in (key, value))
    scale, groups = scale or query.shape[-1] ** -0.5, key.shape[1]
    for rows, seen, hidden in _bands(query, window):
        queries, grads, outputs, log_sums = (
            _grouped(x, rows, groups) for x in (query, grad, output, log_sum[..., None])
        )
        scores = _scores(queries, key[0, :, seen], scale, softcap)
        slope = scale if softcap is None else (scores / softcap).square_().neg_().add_(1).mul_(scale)
        scores.view(-1, *hidden.shape).masked_fill_(hidden, -torch.inf)
        weights = scores.sub_(log_sums).exp_()
        grad_value[0, :, seen] += weights.to(grad.dtype).mT @ grads
        mean = (grads.float() * outputs.float()).sum(-1, keepdim=True)
        grad_scores = (
            (grads @ value[0, :, seen].mT).float().sub_(mean).mul_(weights).mul_(slope).to(grad.dtype)
        )
        grad_key[0, :, seen] += grad_scores.mT @ queries
        grad_query[0, :, rows] = (grad_scores @ key[0, :, seen]).view(query.shape[1], len(hidden), -1)
    return grad_query, grad_key.to(key.dtype), grad_value.to(value.dtype)


def working_bytes(heads: int, tokens: int) -> int:
    """The most that the scores of a document take at once on an accelerator."""
    return _BYTES_PER_SCORE * heads * tokens * _queries_at_once(heads, tokens, _ACCELERATOR_SCORES)


def _queries_at_once(heads: int, reach: int, scores: int) -> int:
    return max(_FEWEST_QUERIES, min(reach // 2, scores // (heads * reach)))


def _bands(query: Tensor, window: int) -> Iterator[tuple[slice, slice, Tensor]]:
    """For each band: its slice of queries, the slice of keys that they see, and the mask of hidden pairs."""
    _, heads, tokens, _ = query.shape
    budget = _CPU_SCORES if query.is_cpu else _ACCELERATOR_SCORES
    step = _queries_at_once(heads, min(window, tokens), budget)
    positions = torch.arange(tokens, device=query.device)
    for start in range(0, tokens, step):
        rows, seen = slice(start, start + step), slice(max(0, start - window + 1), start + step)
        distance = positions[rows, None] - positions[seen]
        yield rows, seen, (distance < 0) | (distance >= window)


def _grouped(stream: Tensor, rows: slice, groups: int) -> Tensor:
    """The heads that share a key head, as one longer run of rows."""
    return stream[0, :, rows].reshape(groups, -1, stream.shape[-1])


def _scores(queries: Tensor, keys: Tensor, scale: float, softcap: float | None) -> Tensor:
    products = (queries @ keys.mT).float()
    return products.mul_(scale) if softcap is None else products.mul_(scale / softcap).tanh_().mul_(softcap)
