"""One document's causal attention by torch's fused CPU kernels. Streams are (1, heads, tokens, head_dim)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_WORTH_SPLITTING = 160
_FEWEST_KEYS, _MOST_RUNS = 128, 8


def forward(streams: Sequence[Tensor], scale: float | None) -> tuple[Tensor, Tensor]:
    """The output and the logarithm of each softmax's denominator, from query, key and value."""
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*streams, 0.0, True, scale=scale)


def backward(streams: Sequence[Tensor], scale: float | None) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of query, key and value, from the output's gradient and all that `forward` took and gave.

    The kernel skips hidden keys only 512 at a time, and has work for only one thread a key head. So it gets
    runs of keys with just the queries that see them, and a key head for each query head.
    """
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    _, groups, tokens, _ = streams[2].shape
    if tokens < _WORTH_SPLITTING:
        return kernel(*streams, 0.0, True, scale=scale)
    grad_key, grad_value = torch.empty_like(streams[2]), torch.empty_like(streams[3])
    grad, query, key, value, output, log_sum = (stream[0].unflatten(0, (groups, -1)) for stream in streams)
    key, value = key.expand_as(query), value.expand_as(query)
    step = _FEWEST_KEYS * math.ceil(tokens / (_FEWEST_KEYS * _MOST_RUNS))

    def through_run(start: int) -> Tensor:
        """Writes the gradients of a run's keys and values, and returns its part of the queries'."""
        run = slice(start, start + step)
        grads, queries, outputs, log_sums = (each[:, :, start:] for each in (grad, query, output, log_sum))
        of_query, of_key, of_value = kernel(
            grads, queries, key[:, :, run], value[:, :, run], outputs, log_sums, 0.0, True, scale=scale
        )
        grad_key[0, :, run], grad_value[0, :, run] = of_key.sum(1), of_value.sum(1)
        return of_query

    grad_query = through_run(0).float()
    for start in range(step, tokens, step):
        grad_query[:, :, start:].add_(through_run(start))
    return grad_query.to(query.dtype).flatten(0, 1)[None], grad_key, grad_value
