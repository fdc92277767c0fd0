"""The one projection to logits, and the two kinds of loss function that take it."""

import pytest
import torch

from ft_models import Head, HeadLoss


@pytest.mark.parametrize("softcap", [None, 2.0])
@pytest.mark.parametrize("trained", [False, True])
def test_every_way_through_a_head_gives_the_same_logits(softcap, trained):
    hidden, weight = torch.randn(5, 8), torch.randn(11, 8).bfloat16()
    ids, values = torch.tensor([9, 2]), torch.randn(2, 8)
    table = weight.float()
    if trained:
        table[ids] = values
    expected = hidden @ table.T
    if softcap:
        expected = softcap * torch.tanh(expected / softcap)
    head = Head(weight, softcap, (ids, values) if trained else None)

    def plain_loss(hidden, weight, softcap=None):
        return Head(weight, softcap).logits(hidden)

    whole_head_loss = HeadLoss(lambda hidden, head: head.logits(hidden, tile_rows=4))
    for loss_fn in (None, plain_loss, whole_head_loss):
        torch.testing.assert_close(head.apply(hidden, loss_fn), expected)
        torch.testing.assert_close(Head(None).apply(expected, loss_fn), expected)


def test_a_head_loss_gets_the_weight_without_a_copy():
    head = Head(torch.randn(11, 8), rows=(torch.tensor([3]), torch.randn(1, 8)))
    assert head.apply(torch.randn(5, 8), HeadLoss(lambda _, head: head.weight)) is head.weight
