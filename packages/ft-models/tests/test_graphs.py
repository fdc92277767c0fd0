"""Passes that are padded, recorded and replayed give what plain ones give. A stand-in records them on the CPU."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ft_models
from ft_models.graphs.padding import Capacity, Inputs, padded_tokens

PASSES = [[20, 9], [5, 3, 4, 11], [45, 40], [7], [2] * 14, [44, 30, 9]]


def at_targets(hidden, head, targets):
    return torch.nn.functional.cross_entropy(head.logits(hidden), targets, reduction="sum")


def results(model, lengths, whole=True):
    draw = torch.Generator().manual_seed(len(lengths))
    ids, targets = torch.randint(256, (2, sum(lengths)), generator=draw)
    targets[torch.rand(len(ids), generator=draw) < 1 / len(lengths) - 0.05] = -100
    loss_fn = ft_models.HeadLoss(
        lambda hidden, head: at_targets(hidden, head, targets), (at_targets, targets) if whole else None
    )
    loss = model(ids, lengths, loss_fn)
    return loss, *torch.autograd.grad(loss / 7, list(model.parameters()))


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("family", ["gemma3_text", "phi3", "qwen2", "qwen3"])
def test_replayed_passes_of_many_sizes_equal_plain_ones(family_model, family, whole, replays, cpu_recorder):
    model = ft_models.load_model(family_model(family)).train()
    plain = [results(model, lengths) for lengths in PASSES]
    ft_models.replay_blocks(model)
    for _ in range(2):
        results(model, PASSES[2], whole)
        recorded = cpu_recorder.recorded
        replayed = [results(model, lengths, whole) for lengths in PASSES]
        torch.testing.assert_close(replayed, plain, rtol=1e-4, atol=1e-5)

    assert cpu_recorder.recorded == recorded  # The second round found all its sizes.
    assert [kind for kind, _ in replays] == ["WholePass" if whole else "Blocks"] * 14


def test_a_replay_follows_weights_that_change_or_move(tiny_model, replays, cpu_recorder):
    model, plain = (ft_models.load_model(tiny_model()).train() for _ in range(2))
    ft_models.replay_blocks(model)
    for change in (lambda weight: weight, lambda weight: weight.mul_(2), lambda weight: weight / 3):
        for each in (model, plain):
            each.model.norm.weight.data = change(each.model.norm.weight.data)
        torch.testing.assert_close(results(model, [9, 4]), results(plain, [9, 4]))
    assert cpu_recorder.recorded == 2


def fill_without_angles(self, inputs, capacity, real=Inputs.fill):
    real(self, inputs, capacity)
    self.contexts[0].sin.zero_()


def test_a_backward_after_another_forward_is_refused(tiny_model, replays, cpu_recorder):
    model = ft_models.load_model(tiny_model()).train()
    ft_models.replay_blocks(model)
    stale = model(torch.arange(50)).sum()
    model(torch.arange(5)).sum().backward()

    with pytest.raises(RuntimeError, match="needs its one backward"):
        stale.backward()


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize(
    ("name", "value", "said"),
    [
        ("padding.Inputs.fill", fill_without_angles, "gives another result"),
        ("replay._WORTHWHILE_TIME", 0.1, "kept busy"),
        ("replay.has_flash_kernel", lambda *_: False, "no flash kernel"),
    ],
)
def test_graphs_that_are_wrong_or_slow_are_given_up(
    tiny_model, replays, cpu_recorder, monkeypatch, caplog, name, value, said, whole
):
    model = ft_models.load_model(tiny_model()).train()
    plain = results(model, [9, 4])
    ft_models.replay_blocks(model)
    monkeypatch.setattr(f"ft_models.graphs.{name}", value)
    caplog.set_level("INFO")

    torch.testing.assert_close(results(model, [9, 4], whole), plain)
    assert not ft_models.is_replaying(model) and not replays
    assert said in caplog.text


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(1, 3000), min_size=1, max_size=20), min_size=1, max_size=4))
def test_padding_covers_every_token_with_documents_that_the_kernel_takes(passes):
    capacity = Capacity(padded_tokens(max(map(sum, passes))))
    for lengths in passes:
        if not capacity.holds(lengths, sum(lengths) // 2):
            capacity = capacity.grown_for(lengths, sum(lengths) // 2)
        sizes = capacity.offsets(lengths).diff().tolist()

        assert sizes[: len(lengths)] == lengths
        assert (len(sizes), sum(sizes)) == (capacity.slots, capacity.tokens)
        assert 0 <= min(sizes) <= max(sizes) <= capacity.longest
        assert sum(lengths) // 2 <= capacity.targets <= capacity.tokens


def test_there_are_few_sizes_with_little_padding():
    assert {padded_tokens(tokens) for tokens in range(1, 4097)} == set(range(512, 4097, 512))
    assert all(padded_tokens(tokens) < 1.25 * tokens for tokens in range(2048, 70000, 7))
