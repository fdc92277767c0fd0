"""Bad requests, and those from the wrong place."""

import pytest

import ft_models

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
TOOL = {"type": "function", "function": {"name": "clock"}}
BAD_SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"$ref": "#/$defs/missing"}}}


def said(content):
    return {"messages": [{"role": "user", "content": content}]}


@pytest.mark.parametrize(
    ("change", "param", "words"),
    [
        ({"frequency_penalty": 0.5}, "frequency_penalty", "can only be 0"),
        ({"logit_bias": {"3": 1}}, "logit_bias", "Remove it"),
        ({"temprature": 1}, "temprature", "Did you mean temperature?"),
        ({"temperature": "1"}, "temperature", "valid number"),
        ({"n": 129}, "n", "128"),
        ({"max_tokens": 0}, "max_tokens", "1"),
        ({"max_completion_tokens": 2}, "max_tokens", "differ"),
        ({"max_tokens": 4090}, "messages", "context holds 4,096"),
        ({"stop": [""]}, "stop", "at least 1"),
        ({"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        ({"stream_options": {"include_usage": True}}, "stream_options", "needs stream"),
        ({"tool_choice": "required"}, "tool_choice", "'auto' or 'none'"),
        ({"tools": [TOOL]}, "messages", "leaves out"),
        ({"tools": [{"function": {"name": "clock", "strict": True}}]}, "tools", "strict"),
        ({"tools": [{}]}, "tools[0]", "names no function"),
        ({"reasoning_effort": "low"}, "reasoning_effort", "never reads"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "need each other"),
        ({"response_format": {"type": "json_object"}, "tools": [TOOL]}, "response_format", "cannot call"),
        ({"response_format": BAD_SCHEMA}, "response_format", "cannot be enforced"),
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": [{"role": "king", "content": "Hi"}]}, "messages[0].role", "not a role"),
        (said([{"type": "image_url", "image_url": {"url": "cat.png"}}]), "messages[0]", "nothing is fetched"),
        (said("long " * 900), "messages", "Shorten"),
        (said("\ud800"), None, "not valid JSON"),
    ],
    ids=range(24),
)
def test_what_cannot_take_effect_is_refused(tiny, change, param, words):
    status, body = tiny.ask("chat/completions", CHAT | change)
    assert (status, body["error"]["type"], body["error"]["param"]) == (400, "invalid_request_error", param)
    assert words in body["error"]["message"]


def test_values_that_ask_for_nothing_are_taken(tiny):
    neutral = {"presence_penalty": 0.0, "logit_bias": {}, "tools": None, "response_format": {"type": "text"}}
    assert tiny.ask("chat/completions", CHAT | neutral)[0] == 200


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ("{", 400, "not valid JSON"),
        ("[" * 9999, 400, "not valid JSON"),
        ("[]", 400, "JSON object"),
        ({}, 400, "prompt: Field required"),
        ({"prompt": ""}, 400, "empty"),
        ({"prompt": [5, 999]}, 400, "vocabulary"),
        ({"prompt": "a" * 5000}, 400, "Shorten"),
        ({"prompt": "a", "echo": True}, 400, "echo"),
        ({"prompt": ["a"] * 65, "n": 2}, 400, "limit is 128"),
        ({"prompt": "a" * 2**21}, 413, "2 MiB"),
        (iter([b" " * 2**20] * 3), 413, "2 MiB"),
        (None, 405, "POST /v1/completions"),
    ],
    ids=range(12),
)
def test_bad_bodies_are_refused(tiny, body, status, words):
    found, answer = tiny.ask("completions", body)
    assert found == status
    assert words in answer["error"]["message"]


def test_foreign_hosts_and_origins_are_refused(tiny):
    own = f"127.0.0.1:{tiny.port}"
    for host in ("site.example", f"localhost.example:{tiny.port}", f"{own}@site.example", ""):
        assert tiny.ask("models", Host=host)[0] == 403
    for origin in ("https://site.example", "null", "http://127.0.0.1:1"):
        assert tiny.ask("chat/completions", CHAT, Origin=origin)[0] == 403
    for headers in ({"Host": f"LocalHost:{tiny.port}"}, {"Host": "[::1]:80"}, {"Origin": f"http://{own}"}):
        assert tiny.ask("models", **headers)[0] == 200


def test_a_key_is_needed_once_there_is_one(serving, tiny_model):
    with serving(key="sesame", names=["Box.example"], tiny=tiny_model()) as running:
        for given in ("", "Bearer sesam", "Bearer sésame", "Basic sesame"):
            status, body = running.ask("models", Authorization=given)
            assert (status, body["error"]["code"]) == (401, "invalid_api_key")
        assert running.ask("nothing")[0] == 401
        assert running.ask("nothing", Authorization="Bearer sesame")[0] == 404
        assert running.ask("models", Authorization="Bearer sesame", Host="box.example:9")[0] == 200


def test_a_thought_is_refused_beside_an_answer_that_must_be_json(tiny, monkeypatch):
    monkeypatch.setattr(ft_models.Tokenizer, "thinking_switch", "think")
    monkeypatch.setattr(ft_models.Tokenizer, "unused_kwargs", lambda *_: [])
    both = {"response_format": {"type": "json_object"}, "chat_template_kwargs": {"think": True}}
    status, body = tiny.ask("chat/completions", CHAT | both)
    assert status == 400
    assert "Remove think" in body["error"]["message"]
