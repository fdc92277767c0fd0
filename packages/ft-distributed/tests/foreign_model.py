"""Run in two processes: shards a plain torch model and checks it against an unsharded twin."""

import sys
import time
from pathlib import Path

import torch
from torch import nn

import ft_distributed
from ft_distributed import gloo


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 6)
        self.blocks = nn.ModuleList(nn.Linear(6, 6) for _ in range(3))
        self.blocks[2].weight = self.blocks[1].weight
        self.head = nn.Linear(6, 11, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, ids):
        hidden = self.embedding(ids)
        for block in self.blocks:
            hidden = block(hidden).tanh()
        return self.head(hidden).sin().sum()


class RowsRead:
    """Stands for a tensor in a file, and notes which rows are taken from it."""

    def __init__(self, tensor, reads):
        self.tensor, self.shape, self.reads = tensor, tensor.shape, reads

    def __len__(self):
        return len(self.tensor)

    def __getitem__(self, rows):
        self.reads.append(self.tensor[rows].numel())
        return self.tensor[rows]


def check_sharding(folder):
    place, reads = ft_distributed.Sharded(), []
    torch.manual_seed(0)
    whole, ids = Tied(), torch.arange(10)
    with torch.device("meta"):
        model = Tied()
    place.shard(model, model.blocks)
    place.load(model, ((name, RowsRead(weight, reads)) for name, weight in whole.named_parameters()))
    assert sum(reads) < 0.55 * sum(weight.numel() for weight in whole.parameters())

    whole(ids).backward()
    model(ids[:3] if place.rank == 0 else ids[3:]).backward()
    gradients = dict(place.gather((name, weight.grad) for name, weight in model.named_parameters()))
    torch.testing.assert_close(gradients, {name: weight.grad for name, weight in whole.named_parameters()})
    assert model.head.weight is model.embedding.weight

    state = {name: weight.detach() for name, weight in model.named_parameters()}
    saving = ft_distributed.save_sharded(state, folder)
    for tensor in state.values():
        tensor.zero_()
    saving.result()
    ft_distributed.load_sharded(state, folder)
    torch.testing.assert_close(dict(place.gather(state.items())), dict(whole.named_parameters()))
    check_prefetch(place)


def check_prefetch(place):
    """As on a GPU, the next block's gather starts before a block computes."""
    place._gathers_ahead = lambda: True
    torch.manual_seed(0)
    whole, x, events = nn.Sequential(*(nn.Linear(6, 6) for _ in range(3))), torch.randn(4, 6), []
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(6, 6) for _ in range(3)))
    place.shard(model, list(model))
    place.load(model, whole.named_parameters())

    class Noted(gloo.GatherInPlace):
        def __call__(self, *args, **kwargs):
            events.append("gather")
            return super().__call__(*args, **kwargs)

    for block in model:
        block.set_custom_all_gather(Noted())
        block.register_forward_hook(lambda *_: events.append("computed"))
    torch.testing.assert_close(model(x), whole(x))
    assert events == ["gather", "gather", "computed", "gather", "computed", "computed"], events


def fail_on_rank_1(_):
    if ft_distributed.launched_rank() == 1:
        raise ZeroDivisionError("the real cause")
    time.sleep(600)


with ft_distributed.reporting():
    {"check_sharding": check_sharding, "fail_on_rank_1": fail_on_rank_1}[sys.argv[1]](Path(sys.argv[2]))
