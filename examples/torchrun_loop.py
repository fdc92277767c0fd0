"""ft-distributed in a plain training loop, which can stop and go on with another number of processes.

torchrun --nproc_per_node 2 examples/torchrun_loop.py checkpoints 10
torchrun --nproc_per_node 1 examples/torchrun_loop.py checkpoints 20
"""

import sys
from pathlib import Path

import torch
from torch import nn

import ft_distributed

BATCH = 12


def build_model() -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(3)))


def batch_of(step: int) -> tuple[torch.Tensor, torch.Tensor]:
    inputs = torch.randn(BATCH, 16, generator=torch.Generator().manual_seed(step))
    return inputs, inputs.flip(1).tanh()


def train(folder: Path, steps: int) -> None:
    place = ft_distributed.Sharded("cuda" if torch.cuda.is_available() else "cpu")
    model = build_model().to(place.device)
    place.shard(model, blocks=list(model))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    done = max((int(saved.name) for saved in folder.glob("[0-9]*")), default=0)
    if done:
        ft_distributed.load_sharded(model.state_dict(), folder / str(done))

    for step in range(done + 1, steps + 1):
        inputs, targets = (rows[place.rank :: place.world_size].to(place.device) for rows in batch_of(step))
        # Gradients are summed over the processes, so each divides by the size of the whole batch.
        loss = (model(inputs) - targets).square().sum() / BATCH
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total = place.sum(loss.detach())
        if place.rank == 0:
            print(step, total.item())

    if steps > done:
        ft_distributed.save_sharded(model.state_dict(), folder / "unfinished").result()
        if place.rank == 0:
            (folder / "unfinished").rename(folder / str(steps))


if __name__ == "__main__":
    with ft_distributed.reporting():
        train(Path(sys.argv[1]), int(sys.argv[2]))
