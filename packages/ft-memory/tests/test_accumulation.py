from types import SimpleNamespace

import torch

import ft_memory


def test_a_gradient_that_is_still_being_copied_is_awaited(monkeypatch):
    """FSDP with CPU offload, in torch 2.11: the hook runs first, and the values arrive when the stream is awaited."""
    weight = torch.nn.Parameter(torch.zeros(4, dtype=torch.bfloat16))
    weight.grad = torch.ones_like(weight)
    stream = SimpleNamespace(synchronize=lambda: weight.grad.fill_(2))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    with ft_memory.accumulate_without_bias([weight], "draw"):
        (weight * 100).sum().backward()

    assert weight.grad.tolist() == [3] * 4


def test_an_overflow_stays_in_the_sum(monkeypatch):
    add, cuda_nan = torch.Tensor.add_, torch.tensor(2**31 - 1, dtype=torch.int32).view(torch.float32)

    def add_as_cuda_does(total, other):
        add(total, other)
        return (
            total.copy_(torch.where(total.isnan(), cuda_nan, total)) if total.is_floating_point() else total
        )

    monkeypatch.setattr(torch.Tensor, "add_", add_as_cuda_does)
    weight = torch.nn.Parameter(torch.zeros(3, dtype=torch.bfloat16))
    weight.grad = torch.ones_like(weight)
    with ft_memory.accumulate_without_bias([weight], "draw"):
        (weight * torch.tensor([torch.nan, -torch.inf, 1])).sum().backward()

    assert weight.grad.isfinite().tolist() == [False, False, True]
