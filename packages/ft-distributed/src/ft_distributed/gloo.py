"""FSDP's two collectives for CPUs. gloo's own copy the whole buffer, and reduce all of it on every process."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_CHUNK_ELEMENTS = 2**20


class _Collective:
    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)


class GatherInPlace(_Collective):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, **_: Any
    ) -> None:
        parts = output_tensor.view(group.size(), -1)
        parts[group.rank()].copy_(input_tensor)
        for owner, part in enumerate(parts):
            dist.broadcast(part.view(torch.uint8), group=group, group_src=owner)


class SumInChunks(_Collective):
    """Gradients travel in their own dtype, and their owner adds them in fp32."""

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, **_: Any
    ) -> None:
        outgoing = input_tensor.view(group.size(), -1).split(_CHUNK_ELEMENTS, dim=1)
        for own, parts in zip(output_tensor.split(_CHUNK_ELEMENTS), outgoing, strict=True):
            arrived = parts.new_empty(parts.shape)
            dist.all_to_all_single(
                arrived.view(torch.uint8), parts.contiguous().view(torch.uint8), group=group
            )
            own.copy_(arrived.sum(0, dtype=torch.float32))
