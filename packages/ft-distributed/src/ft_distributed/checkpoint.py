"""Sharded checkpoints through DCP, as safetensors files: nothing in them is a pickle."""

import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch.distributed as dist
from torch import Tensor

from ft_distributed.processes import side_group

# DCP builds each file in memory before it writes it.
_FILE_BYTES = 64 * 2**20
# How long a network file system may take to show one machine what another wrote.
_LISTING_DELAY_SECONDS = 90
_writer = ThreadPoolExecutor(1, "ft-sharded-checkpoint")


def save_sharded(tensors: Mapping[str, Tensor], folder: str | Path) -> Future[list[str]]:
    """Copy this process's part of `tensors` to the host and write it in the background.

    Every process must call it. The future is done when all of them have written.
    """
    snapshot = {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
    return _writer.submit(write, snapshot, Path(folder), side_group("checkpoint"))


def load_sharded(tensors: dict[str, Tensor], folder: str | Path) -> None:
    """Fill `tensors` in place from what any number of processes saved."""
    import torch.distributed.checkpoint as dcp

    dcp.load(tensors, storage_reader=dcp.HuggingFaceStorageReader(str(folder)))


def write(tensors: Mapping[str, Tensor], folder: Path, group: dist.ProcessGroup) -> list[str]:
    """Write `tensors` and return the files' names. An unsharded tensor that several processes hold is written once."""
    import torch.distributed.checkpoint as dcp

    sizes: list[dict[str, int]] = [{}] * group.size()
    dist.all_gather_object(sizes, {name: t.numel() * t.element_size() for name, t in tensors.items()}, group)
    file_of, written = {}, 0
    for name, size in {name: size for held in sizes for name, size in held.items()}.items():
        file_of[name] = 1 + written // _FILE_BYTES
        written += size
    writer = dcp.HuggingFaceStorageWriter(str(folder), fqn_to_index_mapping=file_of, save_distributed=True)
    # Its overlapped copies wait on this thread's device, which is GPU 0 whatever GPU the tensors are on.
    writer.per_thread_copy_ahead = 0
    try:
        dcp.save(dict(tensors), storage_writer=writer, process_group=group)
    except dcp.CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from None
    seen: list[set[str]] = [set()] * group.size()
    dist.all_gather_object(seen, {file.name for file in folder.iterdir()}, group)
    return sorted(set().union(*seen))


def wait_until_visible(folder: Path, names: list[str]) -> None:
    deadline = time.monotonic() + _LISTING_DELAY_SECONDS
    while missing := [name for name in names if not (folder / name).exists()]:
        if time.monotonic() > deadline:
            raise OSError(
                f"{folder / missing[0]} was written elsewhere. Use a file system that all machines share."
            )
        time.sleep(1)
