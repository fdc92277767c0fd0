"""For each line of input, multiplies for that many seconds, and prints the FLOP/s of torch and of int16 as JSON."""

import json
import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor

import ft_kernels
from ft_memory.tiled_matmul import project
from tools.benchmark.harness.machine import has_native_bf16


def operands(dtype: torch.dtype) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Large products, laid out as in a linear layer's forward and as in its backward."""
    pairs = [
        (torch.randn(2048, 2048), torch.randn(2048, 2048)),
        (torch.randn(1024, 2048), torch.randn(4096, 2048).T),
        (torch.randn(4096, 1024), torch.randn(1536, 1024).T),
    ]
    return [(a.to(dtype), b.to(dtype), torch.zeros(len(a), b.shape[1], dtype=dtype)) for a, b in pairs]


def rate(multiply: Callable[..., object], a: Tensor, b: Tensor, out: Tensor, seconds: float) -> float:
    started, products, elapsed = time.perf_counter(), 0, 0.0
    while not products or elapsed < seconds:
        multiply(a, b, out=out)
        products, elapsed = products + 1, time.perf_counter() - started
    return 2 * a.numel() * b.shape[1] * products / elapsed


def in_int16(a: Tensor, b: Tensor, out: Tensor) -> None:
    with ft_kernels.enabled("cpu", int16=True):
        project(a, b.T, out)


def main() -> None:
    # Nobody computes in bf16 where that is emulated.
    kinds: dict[str, list[tuple[Callable[..., object], Tensor, Tensor, Tensor]]] = {}
    kinds |= {
        "torch": [
            (torch.mm, *each) for each in operands(torch.bfloat16 if has_native_bf16() else torch.float32)
        ]
    }
    if not ft_kernels.missing("cpu"):
        kinds["int16"] = [
            (in_int16, a, b.T.contiguous().bfloat16().T, out) for a, b, out in operands(torch.float32)
        ]
    count = sum(map(len, kinds.values()))

    def rates(seconds: float) -> dict[str, list[float]]:
        return {kind: [rate(*each, seconds / count) for each in products] for kind, products in kinds.items()}

    rates(0)  # The first product allocates the library's buffers.
    for line in sys.stdin:
        print(json.dumps(rates(float(line))), flush=True)


if __name__ == "__main__":
    main()
