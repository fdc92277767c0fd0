"""OpenAI's own client against a real server."""

import json
from typing import Literal

import openai
import pydantic
import pytest
import torch

import ft_models

# OpenAI's client warns at each call of /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")
QUESTION = [{"role": "user", "content": "2+5?"}]
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Today's.", "parameters": CITY}}]


def chat(running, model="tiny", messages=QUESTION, **options):
    return running.client.chat.completions.create(model=model, messages=messages, **options)


def gathered(running, model="tiny", messages=QUESTION, **options):
    """A stream, as the client puts it together."""
    from openai.lib.streaming.chat import ChatCompletionStreamState

    state = ChatCompletionStreamState()
    for chunk in chat(
        running, model, messages, stream=True, stream_options={"include_usage": True}, **options
    ):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


@pytest.fixture
def tokenizer(tiny_model):
    return ft_models.load_tokenizer(tiny_model())


def test_models_are_listed(tiny):
    assert [model.id for model in tiny.client.models.list()] == ["tiny"]
    assert tiny.client.models.retrieve("tiny").object == "model"
    with pytest.raises(openai.NotFoundError, match="Name one of 'tiny'") as refusal:
        chat(tiny, "gpt-4o")
    assert refusal.value.code == "model_not_found"


def test_greedy_text_and_log_probs_are_those_of_transformers(tiny, tiny_model, reference_model, tokenizer):
    prompt, model = tokenizer.encode_prompt(QUESTION), reference_model(tiny_model())
    ids = model.generate(torch.tensor([prompt]), max_new_tokens=9, do_sample=False)
    best = model(ids).logits[0, len(prompt) - 1 : -1].log_softmax(1).topk(2).values.tolist()
    text = tokenizer.decode(ids[0, len(prompt) :].tolist())
    for ask in (chat, gathered):
        answer = ask(tiny, temperature=0, max_completion_tokens=9, logprobs=True, top_logprobs=2)
        (choice,), usage = answer.choices, answer.usage
        assert (choice.message.role, choice.message.content, choice.finish_reason) == (
            "assistant",
            text,
            "length",
        )
        assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (
            len(prompt),
            9,
            ids.shape[1],
        )
        found = [[each.logprob, each.top_logprobs[1].logprob] for each in choice.logprobs.content]
        torch.testing.assert_close(found, best, atol=1e-4, rtol=0)
    plain = tiny.client.completions.create(
        model="tiny", prompt=prompt, temperature=0, max_tokens=9, logprobs=0
    )
    assert plain.choices[0].text == text
    assert plain.choices[0].logprobs.token_logprobs == pytest.approx([own for own, _ in best], abs=1e-4)


def test_a_seed_repeats_each_of_several_answers(tiny):
    def texts(ask, **options):
        return [each.message.content for each in ask(tiny, n=3, max_tokens=12, **options).choices]

    first = texts(chat, seed=-5)
    assert len(set(first)) == 3
    assert first == texts(chat, seed=-5) == texts(gathered, seed=-5) != texts(chat, seed=5)
    assert texts(chat, top_p=1e-6) == texts(chat, extra_body={"top_k": 1}) == texts(chat, temperature=0)


def test_several_prompts_stop_and_stream(tiny, dictate, tokenizer):
    dictate(lambda prompt: [*prompt, *tokenizer.encode(" é END more")])
    asked = {"model": "tiny", "prompt": ["a", "bc"], "n": 2, "stop": " END", "logprobs": 1}
    whole = tiny.client.completions.create(**asked)
    assert [(each.text, each.finish_reason) for each in whole.choices] == [("a é", "stop")] * 2 + [
        ("bc é", "stop")
    ] * 2
    assert whole.usage.prompt_tokens == 3
    assert whole.choices[2].logprobs.tokens[:3] == ["b", "c", " "]
    pieces = [each.choices[0] for each in tiny.client.completions.create(**asked, stream=True)]
    for choice in whole.choices:
        own = [each for each in pieces if each.index == choice.index]
        assert "".join(each.text for each in own) == choice.text
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + ["stop"]
        assert [at for each in own for at in each.logprobs.text_offset] == choice.logprobs.text_offset


def test_a_call_is_read_and_its_result_goes_back(serving, template_model, dictate):
    tokenizer = ft_models.load_tokenizer(template_model("qwen3"))
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Łódź"}}\n</tool_call>'
    prompts = dictate(lambda _: tokenizer.encode(f"<think>\nLook it up.\n</think>\n\n{call}"))
    with serving(tiny=template_model("qwen3")) as running:
        for ask in (gathered, chat):
            (choice,) = ask(running, tools=TOOLS).choices
            message, (made,) = choice.message, choice.message.tool_calls
            assert (choice.finish_reason, message.reasoning_content) == ("tool_calls", "Look it up.")
            assert not message.content
            assert (made.function.name, json.loads(made.function.arguments)) == ("weather", {"city": "Łódź"})
        assert prompts[0] == tokenizer.encode_prompt(QUESTION, TOOLS)

        result = {"role": "tool", "tool_call_id": made.id, "content": "wet"}
        chat(running, messages=[*QUESTION, message, result], tools=TOOLS, max_tokens=1)
        assert f"{call}<|im_end|>\n<|im_start|>user\n<tool_response>\nwet" in tokenizer.decode(prompts[-1])
        assert chat(running, tools=TOOLS, tool_choice="none").choices[0].message.content == call
        assert prompts[-1] == tokenizer.encode_prompt(QUESTION)


def test_the_system_prompt_and_template_arguments_are_the_runs(serving, template_model, train, dictate):
    base = template_model("gptoss")
    keys = "chat_template_kwargs={reasoning_effort: high}", "dataset.system_prompt=Be brief.", "max_steps=1"
    run, tokenizer = train(f"model={base}", *keys).folder, ft_models.load_tokenizer(base)
    prompts = dictate(lambda _: [])

    def system(text):
        return [{"role": "system", "content": text}, *QUESTION]

    with serving(tiny=run) as running:
        chat(running)
        chat(running, messages=system("Rhyme."), reasoning_effort="low")
        chat(running, messages=system(""), extra_body={"chat_template_kwargs": {"reasoning_effort": "low"}})
    assert prompts == [
        tokenizer.encode_prompt(messages, template_kwargs={"reasoning_effort": effort})
        for messages, effort in ((system("Be brief."), "high"), (system("Rhyme."), "low"), (QUESTION, "low"))
    ]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_thinking_2507", "gptoss"])
def test_a_random_model_is_held_to_a_schema(serving, template_model, name):
    class Verdict(pydantic.BaseModel):
        label: Literal["yes", "no"]
        sure: bool

    with serving(tiny=template_model(name)) as running:
        answer = running.client.chat.completions.parse(
            model="tiny", messages=QUESTION, response_format=Verdict, n=2, seed=0
        )
        assert [type(each.message.parsed) for each in answer.choices] == [Verdict] * 2
        (choice,) = gathered(running, response_format={"type": "json_object"}, max_tokens=1).choices
        assert choice.message.content == "{"


def test_a_step_that_fails_ends_its_requests_and_not_the_server(tiny, monkeypatch):
    def fail(*_):
        raise RuntimeError("out of memory")

    with monkeypatch.context() as patch:
        patch.setattr("ft_models.generation.engine.choose", fail)
        with pytest.raises(openai.InternalServerError, match="out of memory"):
            chat(tiny)
        with pytest.raises(openai.APIError, match="out of memory"):
            gathered(tiny)
    assert chat(tiny, max_tokens=1).usage.completion_tokens == 1
    tiny.wait_for_unfinished(0)
