"""A simulated process group, for tracing the memory of a sharded run on fake tensors in one process."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from ft_distributed import gloo


class SilentCollective(gloo.GatherInPlace):
    """Allocates the buffers of a collective, and moves no data."""

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        """Fake tensors have no values to send."""


@contextlib.contextmanager
def process_group(world_size: int) -> Iterator[None]:
    """Inside, this process is rank 0 of a group whose other processes do not exist."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if dist.is_initialized():
        raise RuntimeError("A process group cannot be simulated in a process that has joined a real one.")
    dist.init_process_group("fake", rank=0, world_size=world_size, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()
