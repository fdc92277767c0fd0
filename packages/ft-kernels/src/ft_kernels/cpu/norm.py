"""RMSNorm, with the residual addition before it or RoPE after it."""

import struct

from torch import Tensor

from ft_kernels.cpu.library import address, all_fp32, call
from ft_kernels.cpu.matrix import ABSENT, is_plain, matrix
from ft_kernels.norms import NormKernels, Steps

# The fields of `norm` in norm.c, but for the weight that ends it.
_FIELDS = struct.Struct("12q2d")
_TASK_VALUES = 2**15


def _takes(first: Tensor, steps: Steps) -> bool:
    return all_fp32(first, steps.cos, steps.sin) and (steps.weight is None or is_plain(steps.weight[None]))


def _forward(hidden: Tensor, addend: Tensor | None, steps: Steps, out: Tensor, stream: Tensor | None) -> None:
    _run(hidden, addend, steps, out, stream, None)


def _backward(
    grad: Tensor, of_stream: Tensor | None, hidden: Tensor | None, steps: Steps, out: Tensor, trains: bool
) -> Tensor | None:
    rows, task_rows, width = _sizes(out)
    sums = grad.new_empty(-(rows // -task_rows), width) if trains else None
    _run(hidden, of_stream, steps, out, sums, grad)
    return sums


def _sizes(values: Tensor) -> tuple[int, int, int]:
    width = values.shape[-1]
    return values.numel() // width, -(_TASK_VALUES // -width), width


def _run(
    hidden: Tensor | None, addend: Tensor | None, steps: Steps, out: Tensor, *more: Tensor | None
) -> None:
    cos, sin, weight, eps, offset = steps
    turning = (1, 0) if cos is None else (out.shape[1], cos.shape[-1])
    fields = _FIELDS.pack(
        *map(address, (hidden, addend, cos, sin, out, *more)), *_sizes(out), *turning, eps, offset
    )
    call("ft_norm", fields + (ABSENT if weight is None else matrix(weight[None]).fields))


KERNELS = NormKernels(_takes, _forward, _backward)
