"""ft-peft's layers that share an input: each weight's product, with its adapter's added in the same pass."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ft_kernels import state
from ft_kernels.cpu import products
from ft_kernels.cpu.library import all_fp32
from ft_kernels.cpu.matrix import Matrix, matrix, stored_weight
from ft_kernels.cpu.products import Sum
from ft_kernels.memory import empty


def linear(
    x: Tensor, stored: list[Tensor], count: int, a: Tensor | None, bs: list[Tensor], scale: float
) -> Any:
    weights = _weights(stored, count, x.shape[1])
    tokens = x.shape[0]
    if not (weights and products.takes(tokens) and all_fp32(x, a, *bs)):
        return NotImplemented
    outputs = [empty(x, tokens, weight.rows) for weight in weights]
    low, left, first = x.new_empty(tokens, 0 if a is None else a.shape[0]), matrix(x), []
    terms = [[(left, weight)] for weight in weights]
    if a is not None:
        first = [Sum(matrix(low), [(left, matrix(a))], scale)]
        for own, part, b in zip(terms, first[0].out.split([b.shape[1] for b in bs]), bs, strict=True):
            own.append((part, matrix(b)))
    products.forward([*first, *(Sum(matrix(out), own) for out, own in zip(outputs, terms, strict=True))])
    return [*outputs, low]


def linear_backward(
    grads: list[Tensor],
    stored: list[Tensor],
    x: Tensor | None,
    a: Tensor | None,
    bs: list[Tensor],
    low: Tensor,
    scale: float,
    columns: int,
) -> Any:
    weights = _weights(stored, len(grads), columns if a is None else a.shape[1])
    if not (weights and (columns or bs) and state.int16() and all_fp32(*grads, x, a, *bs)):
        return NotImplemented
    of_x, lefts = empty(low, low.shape[0], columns), [matrix(grad) for grad in grads]
    terms = [(left, weight.T) for left, weight in zip(lefts, weights, strict=True)]
    if a is None or x is None:
        products.in_int16([Sum(matrix(of_x), terms)])
        return [of_x, low.new_empty(0)]
    of_low, ranks = matrix(low.new_empty(low.shape)), [b.shape[1] for b in bs]
    parts = zip(of_low.split(ranks), lefts, bs, strict=True)
    sums = [Sum(part, [(left, matrix(b).T)], scale) for part, left, b in parts]
    products.in_int16([*sums, Sum(matrix(of_x), [*terms, (of_low, matrix(a).T)])] if columns else sums)
    of_a, *of_bs = (factor.new_empty(factor.shape) for factor in (a, *bs))
    for_bs = zip(matrix(low).split(ranks), lefts, (matrix(each).T for each in of_bs), strict=True)
    products.adapter_gradients([(of_low, matrix(x), matrix(of_a)), *for_bs])
    return [of_x, of_a, *of_bs]


def _weights(stored: Sequence[Tensor], count: int, columns: int) -> list[Matrix]:
    """None of them if any is in a format that the kernels do not read."""
    size = len(stored) // count
    weights = [stored_weight(stored[start : start + size], columns) for start in range(0, len(stored), size)]
    known = [weight for weight in weights if weight is not None]
    return known if len(known) == count else []
