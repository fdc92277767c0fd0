"""The first of any number of processes that do not exist, for tracing its memory on fake tensors."""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ft_distributed import gloo
from ft_distributed.sharded import Sharded, Sharding

T = TypeVar("T")


class _Silent(gloo.GatherInPlace):
    def __call__(self, *args: Any, **kwargs: Any) -> None:
        """There are no values to move, and no one to send them to."""


class _Imagined(Sharded):
    def __init__(self, processes: int, shards: int, sharding: Sharding, accelerator: bool) -> None:
        self.device = self.storage = torch.device("cpu")
        self.rank, self.world_size, self.replicas = 0, processes, processes // shards
        self._shards, self._sharding, self._cpu_offload = shards, sharding, False
        self._accelerator = accelerator
        self._made_mesh = super()._mesh()  # Its ranks must be real tensors.

    def _mesh(self) -> Any:
        return self._made_mesh

    def _gathers_ahead(self) -> bool:
        return self._accelerator

    def _own_collectives(self) -> tuple[Any, Any] | None:
        return _Silent(), _Silent()

    def _sums_in_fp32_by_itself(self) -> bool:
        return self.world_size <= 2 if self._accelerator else super()._sums_in_fp32_by_itself()

    def sum(self, tensor: Tensor) -> Tensor:
        return tensor

    def exchange(self, value: T) -> list[T]:
        return [value] * self.world_size


@contextlib.contextmanager
def imagined(processes: int, shards: int, sharding: Sharding, accelerator: bool) -> Iterator[Sharded]:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if dist.is_initialized():
        raise RuntimeError("Processes cannot be imagined in one that has joined real ones.")
    dist.init_process_group("fake", rank=0, world_size=processes, store=FakeStore())
    try:
        yield _Imagined(processes, shards, sharding, accelerator)
    finally:
        dist.destroy_process_group()
