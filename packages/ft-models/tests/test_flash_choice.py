"""Which cards get flash attention, with tensors that claim to be on one."""

from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from ft_models.ops import attention, flash_attention


@pytest.fixture
def card(monkeypatch):
    """An Ampere card, for which torch gives the answer that the test sets. Returns the questions it got."""

    def install(answer):
        questions = []
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (8, 6))
        monkeypatch.setattr(
            torch._C, "_can_use_flash_attention", lambda asked, _: questions.append(asked) or answer
        )
        return questions

    flash_attention._ask_torch.cache_clear()
    yield install
    flash_attention._ask_torch.cache_clear()


@pytest.mark.parametrize("answer", [True, False])
def test_torch_decides_and_is_asked_once(card, monkeypatch, answer):
    used = []
    monkeypatch.setattr(flash_attention, "attend_flash", lambda query, *_: used.append(query) or query)
    documents = attention.Documents.of([5, 3], torch.device("cpu"))
    with FakeTensorMode(allow_non_fake_inputs=True) as fake, torch.no_grad():
        query = torch.empty(8, 2, 64, dtype=torch.bfloat16)
        monkeypatch.setattr(type(query), "is_cuda", True)
        monkeypatch.setattr(type(query), "is_cpu", False)
        monkeypatch.setattr(
            attention, "_split", lambda _, *streams: [tuple(map(attention._batched, streams))]
        )
        questions = card(answer)
        for _ in range(2):
            assert attention.attend(query, query, query, documents).fake_mode is fake

    (asked,) = questions
    assert bool(used) == answer
    assert (asked.query.dtype, asked.query.shape[-1]) == (torch.bfloat16, 64)
    assert asked.is_causal and asked.query.requires_grad


class OnCard:
    is_cuda, dtype, device = True, torch.bfloat16, torch.device("cpu")


@pytest.mark.parametrize("answer", [True, False])
def test_the_question_breaks_no_compiled_graph(monkeypatch, answer):
    monkeypatch.setattr(flash_attention, "_ask_torch", lambda device, dtype, size: answer and size == 64)
    # For this module alone: the compiler would look for the card's driver.
    cuda = SimpleNamespace(is_available=lambda: True)
    monkeypatch.setattr(attention, "torch", SimpleNamespace(cuda=cuda, float32=torch.float32))

    def block(query):
        return query + attention.has_flash_kernel(OnCard(), query.shape[-1])

    torch._dynamo.reset()
    compiled = torch.compile(block, backend="eager", fullgraph=True, dynamic=True)
    assert bool(compiled(torch.zeros(3, 64)).all()) == answer
    assert not compiled(torch.zeros(3, 128)).any()
