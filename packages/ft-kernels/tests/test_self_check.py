"""A kernel that is wrong or cannot run on this machine gives way to its reference."""

import pytest
import torch

import ft_memory  # noqa: F401  (defines its operators)
from ft_kernels.self_check import SelfCheck


def doubled(values, _):
    return values * 2


def absent(values, _):
    raise RuntimeError("no compiler\nand a long trace")


def in_place_too(values, _):
    return values.mul_(2)


@pytest.mark.parametrize(
    ("kernel", "said"),
    [
        (doubled, None),
        (lambda *_: NotImplemented, None),
        (lambda values, _: values * 2.01, "gives another result"),
        (lambda values, _: values.double() * 2, "gives another result"),
        (lambda values, _: values * torch.nan, "gives another result"),
        (in_place_too, "gives another result"),
        (absent, "cannot run here (no compiler)"),
    ],
)
def test_a_kernel_is_used_only_if_it_agrees_even_on_inputs_that_are_zero(kernel, said, caplog):
    check, arguments, state = SelfCheck("double", kernel), (torch.zeros(100, 8), None), torch.get_rng_state()

    assert [check.passes(doubled, arguments) for _ in range(2)] == [said is None] * 2
    assert [said in message for message in caplog.messages] == [True] * bool(said)
    assert torch.equal(torch.get_rng_state(), state)


def test_each_width_is_checked_once_for_any_number_of_tokens():
    widths = []
    check = SelfCheck(
        "double", lambda values, _: widths.append(values.shape[1]) or values * (values.shape[1] // 4)
    )

    assert [check.passes(doubled, (torch.ones(shape), None)) for shape in [(5, 8), (9, 8), (5, 4)]] == [
        True,
        True,
        False,
    ]
    assert widths == [8, 4]


@pytest.mark.parametrize("fault", [None, "zeros", "no softmax", "counts ignored"])
def test_a_wrong_loss_shows_in_a_large_vocabulary_when_all_real_targets_are_ignored(fault):
    reference = torch.ops.ft_memory.cross_entropy

    def kernel(logits, softcap, targets):
        losses = reference(logits, softcap, targets.clamp(min=0) if fault == "counts ignored" else targets)
        if fault in ("zeros", "no softmax"):
            logits.clamp_(max=0).mul_(fault != "zeros")
        return losses * (fault != "zeros")

    arguments = torch.zeros(2, 151936, dtype=torch.bfloat16), None, torch.full((2, 1), -100)
    assert SelfCheck("loss", kernel).passes(reference, arguments) == (fault is None)
