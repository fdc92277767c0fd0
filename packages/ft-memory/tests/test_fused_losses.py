"""Each fused loss against a plain one that holds all logits."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from ft_memory import linear_cross_entropy, linear_distillation, linear_log_probs

VOCAB = 301
COMPILED = pytest.param(True, marks=pytest.mark.slow)


def head(seed, width=16, vocab=VOCAB, tokens=40):
    torch.manual_seed(seed)
    return torch.randn(tokens, width, requires_grad=True), torch.randn(vocab, width, requires_grad=True)


def labels(targets=30, tokens=40):
    torch.manual_seed(9)
    chosen = torch.randint(290, (tokens,))
    chosen[torch.randperm(tokens)[targets:]] = -100
    return chosen


def logits(hidden, weight, softcap=None):
    plain = hidden @ weight.T
    return plain if softcap is None else softcap * torch.tanh(plain / softcap)


def given(hidden, weight, as_logits):
    return (hidden @ weight.T, None) if as_logits else (hidden, weight)


def assert_same(fused, plain, *inputs):
    factors = torch.randn(plain.shape)
    torch.testing.assert_close(
        *((value, *torch.autograd.grad(value, inputs, factors)) for value in (fused, plain)),
        atol=1e-4,
        rtol=1e-4,
    )


def plain_distillation(student, teacher, targets, divergence, temperature, ratio, vocab=VOCAB):
    log_q, log_p = ((z[targets != -100, :vocab] / temperature).log_softmax(1) for z in (student, teacher))
    pair = (log_q, log_p) if divergence == "forward" else (log_p, log_q)
    kl = F.kl_div(*pair, log_target=True, reduction="sum")
    cross_entropy = F.cross_entropy(student, targets, reduction="sum")
    return ratio * temperature**2 * kl + (1 - ratio) * cross_entropy, kl, cross_entropy


@pytest.mark.parametrize("compile", [False, COMPILED])
@pytest.mark.parametrize(("softcap", "as_logits"), [(3.0, False), (None, True), (3.0, True)])
def test_cross_entropy_takes_a_softcap_and_logits(softcap, as_logits, compile):
    student, targets = head(0), labels()
    inputs = given(*student, as_logits)
    before = inputs[0].detach().clone()
    fused = linear_cross_entropy(*inputs, targets, softcap=softcap, chunk_tokens=7, compile=compile)

    assert_same(fused, F.cross_entropy(logits(*student, softcap), targets, reduction="sum"), *student)
    assert torch.equal(inputs[0], before)


@pytest.mark.parametrize("targets", [0, 1, 30])
@pytest.mark.parametrize("head_kind", ["frozen", "trained", "none"])
@pytest.mark.parametrize("softcap", [None, 3.0])
def test_log_probs_equal_the_plain_ones(softcap, head_kind, targets):
    (hidden, weight), wanted = head(0), labels(targets)
    weight.requires_grad_(head_kind != "frozen")
    first, second = given(hidden, weight, head_kind == "none")
    fused = linear_log_probs(
        first.view(4, 10, -1), second, wanted.view(4, 10), softcap=softcap, chunk_tokens=7
    )
    plain = -F.cross_entropy(logits(hidden, weight, softcap), wanted, reduction="none")

    assert_same(fused, plain.view(4, 10), *(tensor for tensor in (hidden, weight) if tensor.requires_grad))


@pytest.mark.parametrize("divergence", ["forward", "reverse"])
@pytest.mark.parametrize(
    ("temperature", "ratio", "softcaps", "as_logits", "targets", "compile"),
    [
        (1.0, 1.0, (None, None), False, 30, False),
        (2.5, 0.3, (None, None), False, 30, False),
        (0.5, 0.0, (None, None), False, 1, False),
        (2.0, 0.5, (None, None), False, 0, False),
        (2.0, 0.5, (3.0, 5.0), False, 30, False),
        (2.0, 0.5, (None, 5.0), True, 30, False),
        pytest.param(2.0, 0.3, (3.0, 5.0), False, 30, True, marks=pytest.mark.slow),
    ],
)
def test_distillation_equals_the_plain_one(
    divergence, temperature, ratio, softcaps, as_logits, targets, compile
):
    student, teacher, wanted = head(0), head(1, width=24), labels(targets)
    settings = {"divergence": divergence, "temperature": temperature, "ratio": ratio}
    fused = linear_distillation(
        *given(*student, as_logits),
        *given(*teacher, as_logits),
        wanted,
        **settings,
        softcap=softcaps[0],
        teacher_softcap=softcaps[1],
        chunk_tokens=7,
        compile=compile,
    )
    plain = plain_distillation(
        logits(*student, softcaps[0]), logits(*teacher, softcaps[1]), wanted, **settings
    )

    torch.testing.assert_close(fused[1:], plain[1:])
    assert torch.autograd.grad(fused.loss, teacher, allow_unused=True, retain_graph=True) == (None, None)
    assert_same(fused.loss, plain[0], *student)


@pytest.mark.parametrize("teacher_vocab", [295, 320])
def test_heads_padded_to_different_sizes_need_the_shared_size(teacher_vocab):
    student, teacher, wanted = head(0), head(1, vocab=teacher_vocab), labels()
    with pytest.raises(ValueError, match=f"301 logits and the teacher {teacher_vocab}"):
        linear_distillation(*student, *teacher, wanted)

    fused = linear_distillation(*student, *teacher, wanted, vocab_size=290)
    plain = plain_distillation(logits(*student), logits(*teacher), wanted, "forward", 1.0, 0.5, 290)
    assert_same(fused.loss, plain[0], *student)


def test_bf16_activations_give_fp32_sums_close_to_the_exact_ones():
    student, teacher = ([(0.5 * t).bfloat16() for t in head(seed)] for seed in (0, 1))
    exact = [logits(hidden.float(), weight.float()) for hidden, weight in (student, teacher)]
    fused = linear_distillation(*student, *teacher, labels()).loss
    plain = plain_distillation(*exact, labels(), "forward", 1.0, 0.5)[0]

    torch.testing.assert_close(fused, plain, rtol=2e-3, atol=0)
    torch.testing.assert_close(
        *(torch.autograd.grad(v, student) for v in (fused, plain)), rtol=0.03, atol=0.03
    )


@pytest.mark.parametrize("loss", ["distillation", "log_probs"])
def test_logits_exist_for_one_chunk_at_a_time(loss):
    class Largest(TorchDispatchMode):
        rows = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.ndim == 2 and result.shape[1] == VOCAB:
                self.rows = max(self.rows, len(result))
            return result

    student, teacher, wanted = head(0, tokens=400), head(1, tokens=400), labels(400, 400)
    with Largest() as largest:
        if loss == "distillation":
            linear_distillation(*student, *teacher, wanted, chunk_tokens=50).loss.backward()
        else:
            linear_log_probs(*student, wanted, chunk_tokens=50).sum().backward()
    assert largest.rows == 50


@pytest.mark.parametrize("softcap", [None, 3.0])
def test_rows_that_stand_in_for_those_of_a_frozen_head(softcap):
    (hidden, weight), targets = head(0), labels()
    ids = torch.cat([torch.tensor([300]), targets[targets >= 0].unique()[:2]])
    rows = torch.randn(3, 16, requires_grad=True)
    options = {"softcap": softcap, "head_rows": (ids, rows), "chunk_tokens": 7}

    def plain():
        whole = weight.detach().index_copy(0, ids, rows)
        return F.cross_entropy(logits(hidden, whole, softcap), targets, reduction="none")

    assert_same(
        linear_cross_entropy(hidden, weight.detach(), targets, **options), plain().sum(), hidden, rows
    )
    assert_same(linear_log_probs(hidden, weight.detach(), targets, **options), -plain(), hidden, rows)
