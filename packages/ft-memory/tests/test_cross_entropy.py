import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from ft_memory import linear_cross_entropy, linear_log_probs, online_softmax, tiled_matmul


def case(targets=5, tokens=40, dtype=torch.float32, device="cpu"):
    torch.manual_seed(0)
    hidden, weight = torch.randn(tokens, 16), torch.randn(301, 16).to(dtype)
    labels = torch.randint(301, (tokens,))
    labels[: tokens - targets] = -100
    return hidden.to(device).requires_grad_(), weight.to(device).requires_grad_(), labels


def with_gradients(loss, *inputs):
    return loss, *torch.autograd.grad(0.25 * loss, inputs)


def plain(hidden, weight, labels):
    return F.cross_entropy(hidden @ weight.float().T, labels.to(hidden.device), reduction="sum")


@pytest.mark.parametrize("chunk_tokens", [1, 3, 1000])
@pytest.mark.parametrize("targets", [0, 1, 5, 40])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_equals_plain_cross_entropy(chunk_tokens, targets, device):
    hidden, weight, labels = case(targets, device=device)
    fused = linear_cross_entropy(hidden, weight, labels, chunk_tokens=chunk_tokens)

    torch.testing.assert_close(
        with_gradients(fused, hidden, weight), with_gradients(plain(hidden, weight, labels), hidden, weight)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("head_rows", "chunk_tokens"), [(1, None), (100, 7), (301, None), (1024, 1)])
@pytest.mark.parametrize("scale", [0.1, 10])
def test_a_frozen_head_is_walked_in_runs_of_rows(monkeypatch, head_rows, chunk_tokens, dtype, scale):
    monkeypatch.setattr(online_softmax, "_HEAD_ROWS", head_rows)
    monkeypatch.setattr(tiled_matmul, "project", None)
    hidden, weight, labels = case(30, dtype=dtype)
    weight, factors = scale * weight.detach(), torch.rand(40)
    labels[-4:] = torch.tensor([0, 99, 100, 300])
    exact = -F.cross_entropy(hidden.double() @ weight.double().T, labels, reduction="none").float()
    each = linear_log_probs(hidden, weight, labels, chunk_tokens=chunk_tokens)
    summed = linear_cross_entropy(hidden, weight, labels, chunk_tokens=chunk_tokens)

    torch.testing.assert_close(
        (each, summed, *torch.autograd.grad(each @ factors + 2 * summed, hidden)),
        (exact, -exact.sum(), *torch.autograd.grad(exact @ (factors - 2), hidden)),
        atol=5e-5 * scale,
        rtol=1e-5,
    )


def test_a_first_run_of_impossible_tokens_changes_no_loss(monkeypatch):
    monkeypatch.setattr(online_softmax, "_HEAD_ROWS", 100)
    hidden, weight, labels = torch.ones(2, 4), torch.randn(301, 4), torch.tensor([100, 300])
    weight[:100] = -torch.inf

    torch.testing.assert_close(linear_cross_entropy(hidden, weight, labels), plain(hidden, weight, labels))


@pytest.mark.parametrize("target", [-1, 301])
def test_a_target_outside_a_frozen_head_is_an_error(target):
    hidden, weight, labels = case()
    labels[-1] = target
    with torch.no_grad(), pytest.raises((IndexError, RuntimeError), match="out of"):
        linear_cross_entropy(hidden, weight, labels)


def test_a_bf16_head_is_widened_tile_by_tile(monkeypatch):
    monkeypatch.setattr(tiled_matmul, "_CPU_TILE_ELEMENTS", 16 * 70)
    hidden, weight, labels = case(30, dtype=torch.bfloat16)
    fused = with_gradients(linear_cross_entropy(hidden, weight, labels, chunk_tokens=16), hidden, weight)
    expected = with_gradients(plain(hidden, weight, labels), hidden, weight)

    torch.testing.assert_close(fused[:2], expected[:2])
    torch.testing.assert_close(fused[2], expected[2], atol=4e-3, rtol=1e-2)


def test_logits_exist_for_one_chunk_of_targets_at_a_time():
    class Largest(TorchDispatchMode):
        rows = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.ndim == 2 and result.shape[1] == 301:
                self.rows = max(self.rows, len(result))
            return result

    for targets, most in ((400, 50), (20, 20)):
        with Largest() as largest:
            linear_cross_entropy(*case(targets, tokens=400), chunk_tokens=50).backward()
        assert largest.rows == most


def test_batched_hidden_states_and_no_grad_give_the_same_sum():
    hidden, weight, labels = case(30)
    with torch.no_grad():
        batched = linear_cross_entropy(hidden.view(4, 10, 16), weight, labels.view(4, 10))
    torch.testing.assert_close(batched, plain(hidden, weight, labels).detach())


def test_a_second_backward_is_an_error_and_not_a_wrong_gradient():
    loss = linear_cross_entropy(*case())
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="only once"):
        loss.backward()


@pytest.mark.parametrize("threads", [2, 3, 7])
def test_the_heads_rows_are_split_among_any_number_of_threads(monkeypatch, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(tiled_matmul, "_CPU_TILE_ELEMENTS", 32 * 800)
    x, weight = torch.randn(20, 32), torch.randn(2000, 32).bfloat16()

    torch.testing.assert_close(tiled_matmul.project(x, weight), x @ weight.float().T)
