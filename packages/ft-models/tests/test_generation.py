"""Generating one text, and drawing its tokens."""

import collections

import pytest
import torch
from torch import nn

import ft_models
from ft_models import generate

PROMPT = torch.randint(256, (30,), generator=torch.Generator().manual_seed(0)).tolist()


class Other(nn.Module):
    """A model that follows the contract and is not native."""

    def __init__(self, inner, *, plain):
        super().__init__()
        self.inner, self.config, self.plain = inner, inner.config, plain

    def forward(self, input_ids, lengths=None, loss_fn=None):
        if self.plain:
            return loss_fn(self.inner(input_ids, lengths), None)
        return self.inner(input_ids, lengths, loss_fn)


@pytest.fixture
def model(family_model):
    return ft_models.load_model(family_model("mistral"))


def test_greedy_text_equals_transformers(family, family_model, reference_model):
    ours, theirs = ft_models.load_model(family_model(family)), reference_model(family_model(family))
    # Phi's RoPE changes after 40 tokens, where transformers' own cache goes stale.
    options = {"max_new_tokens": 14, "do_sample": False, "eos_token_id": None, "use_cache": False}
    expected = [
        theirs.generate(torch.tensor([PROMPT[:size]]), **options)[0, size:].tolist() for size in (30, 4)
    ]
    answers = ft_models.Engine(ours).run(ft_models.Request(PROMPT[:size], 14) for size in (30, 4))

    assert [answer.ids for answer in answers] == expected


@pytest.mark.parametrize("plain", [False, True])
def test_any_model_of_the_contract_generates(family_model, plain):
    model, options = ft_models.load_model(family_model("gemma2")), {"temperature": 1, "seed": 1}
    expected = list(generate(model, PROMPT, max_new_tokens=8, **options))

    assert list(generate(Other(model, plain=plain), PROMPT, max_new_tokens=8, **options)) == expected


def test_it_ends_before_a_stop_token_and_at_the_end_of_the_context(model):
    options = {"max_new_tokens": 10, "temperature": 2, "seed": 0}
    text = list(generate(model, PROMPT, **options))

    assert list(generate(model, PROMPT, stop_ids=[text[6]], **options)) == text[: text.index(text[6])]
    assert len(list(generate(model, [1] * 510, **options))) == 3
    assert not list(generate(model, PROMPT, max_new_tokens=0))


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [0.5, 0.3, 0.15, 0.05]),
        ({"temperature": 0.5}, [0.25, 0.09, 0.0225, 0.0025]),
        ({"temperature": 1e-300}, [1, 0, 0, 0]),
        ({"top_k": 2}, [0.5, 0.3, 0, 0]),
        ({"top_p": 0.85}, [0.5, 0.3, 0.15, 0]),
        ({"top_p": 0.01}, [1, 0, 0, 0]),
        ({"top_p": 1e-50}, [1, 0, 0, 0]),
        ({"top_k": 2, "top_p": 0.6}, [1, 0, 0, 0]),
        ({"top_k": 99, "top_p": 1}, [0.5, 0.3, 0.15, 0.05]),
    ],
)
def test_tokens_are_drawn_as_the_options_say(model, options, weights):
    fixed = Other(model, plain=True)
    fixed.forward = lambda ids, lengths, loss_fn: loss_fn(torch.tensor([[0.05, 0.15, 0.3, 0.5]]).log(), None)
    drawn = collections.Counter(
        generate(fixed, [0], max_new_tokens=500, seed=0, **{"temperature": 1} | options)
    )

    assert set(drawn) <= {3 - index for index, weight in enumerate(weights) if weight}
    expected = [weight / sum(weights) for weight in weights]
    assert [drawn[3 - index] / 500 for index in range(4)] == pytest.approx(expected, abs=0.05)


def test_a_training_model_is_left_as_it_was_between_tokens(model):
    model.train().model.norm.eval()
    modes, state, seen = [module.training for module in model.modules()], torch.get_rng_state(), []
    model.model.layers[0].register_forward_pre_hook(
        lambda block, _: seen.append(block.training or torch.is_grad_enabled())
    )
    for _ in generate(model, PROMPT, max_new_tokens=2, temperature=1):
        assert torch.is_grad_enabled()
        assert [module.training for module in model.modules()] == modes

    assert seen == [False, False]
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ([], {}, "0 tokens"),
        ([1] * 513, {}, "513 tokens"),
        ([264], {}, "vocabulary"),
        ([1], {"temperature": -1}, "temperature"),
        ([1], {"top_k": 0}, "top_k"),
        ([1], {"top_p": 1.5}, "top_p"),
        ([1], {"images": ["a.png"]}, "no images"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(model, prompt, options, cause):
    with pytest.raises(ValueError, match=cause):
        generate(model, prompt, max_new_tokens=1, **options)


def test_diverged_weights_give_an_error_and_no_text(model):
    model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(FloatingPointError, match="not finite"):
        next(generate(model, PROMPT, max_new_tokens=1))
