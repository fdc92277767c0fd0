"""How much gets pinned, with stand-ins for CUDA's calls."""

import contextlib
import gc
import mmap
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from ft_memory import activation_storage
from ft_memory.pinning import host_tensors

# A block of Qwen2.5-7B, a sixteenth as wide.
BLOCK = [(224, 224), (32, 224), (32, 224), (224, 224), (1184, 224), (1184, 224), (224, 1184), (224,), (0,)]


def as_torch_pins(size):
    """The rule of torch's allocator, which its headers must still have."""
    header = Path(torch.__file__).parent / "include/ATen/core/CachingHostAllocator.h"
    assert "PowerOf2Ceil(size)" in header.read_text(encoding="utf-8")
    return 1 << (size - 1).bit_length()


@pytest.fixture
def registered(monkeypatch):
    regions = {}
    runtime = SimpleNamespace(
        cudaHostRegister=lambda address, size, flags: regions.update({address: size}),
        cudaHostUnregister=regions.pop,
    )
    assert all(hasattr(torch._C._cudart, name) for name in vars(runtime) if torch.backends.cuda.is_built())
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    for name in ("check_error", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: None)
    return regions


def test_streamed_weights_share_one_slab_of_their_own_size_until_the_last_is_gone(registered):
    like = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in BLOCK * 28]
    needed = sum(tensor.nbytes for tensor in like)
    hosts = [host.fill_(index) for index, host in enumerate(host_tensors(like, torch.device("cuda")))]
    ((start, size),) = registered.items()

    assert needed <= size < 1.001 * needed
    assert sum(as_torch_pins(tensor.nbytes) for tensor in like) > 1.8 * needed
    assert start % mmap.PAGESIZE == size % mmap.PAGESIZE == 0
    assert [(host.shape, host.dtype) for host in hosts] == [(each.shape, each.dtype) for each in like]
    assert all(start <= host.data_ptr() <= start + size - host.nbytes for host in hosts if host.numel())
    assert all((host == index).all() for index, host in enumerate(hosts))
    del hosts[1:]
    gc.collect()
    assert registered
    hosts.clear()
    assert not registered


def test_offloaded_bytes_fill_slabs_that_torch_does_not_round_and_later_steps_reuse(monkeypatch):
    assert as_torch_pins(activation_storage._SLAB_BYTES) == activation_storage._SLAB_BYTES
    monkeypatch.setattr(activation_storage, "_SLAB_BYTES", 2**14)
    store = activation_storage.HostStore(torch.device("cpu"), 2, use_stream=False)
    for size in (8448, 40001, 300, 33000):
        sent = [torch.randint(256, (size + index,), dtype=torch.uint8) for index in range(20)]
        tickets = [store.put(raw) for raw in sent]
        assert all(map(torch.equal, sent, (store.get(ticket).result() for ticket in tickets)))
        tickets.clear()

    assert 20 * 40001 < sum(slab.nbytes for slab in store._slabs) < 1.01 * 20 * 40001 + 2**14
