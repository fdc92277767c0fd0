"""Many clients at once, some of which hang up."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import ft_models
from ft_recipes.serving import worker

# OpenAI's client warns at each call of /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")
LONG = {"prompt": "a", "max_tokens": 4000}


@pytest.fixture
def answers(dictate, monkeypatch):
    """The engines' answers so far. Each repeats its prompt until max_tokens."""
    dictate(lambda prompt: [*prompt] * 4000)
    made, add = [], ft_models.Engine.add

    def recording(engine, request):
        made.append(add(engine, request))
        return made[-1]

    monkeypatch.setattr(ft_models.Engine, "add", recording)
    return made


def test_200_requests_all_end_and_leave_the_cache_empty(tiny, answers):
    def client(number):
        body = {"prompt": f"{number:03}", "max_tokens": 6, "stream": bool(number % 2)}
        if number % 5 == 0:
            with contextlib.closing(tiny.send("completions", body | LONG)) as connection:
                return body["stream"] and connection.getresponse().readline()
        answer = tiny.client.completions.create(model="tiny", **body)
        return "".join(each.choices[0].text for each in (answer if body["stream"] else [answer]))

    with ThreadPoolExecutor(32) as clients:
        texts = list(clients.map(client, range(200)))
    assert all(text == f"{number:03}" * 2 for number, text in enumerate(texts) if number % 5)
    tiny.wait_for_unfinished(0)
    # A client may also be gone before its request reaches the engine.
    reasons = [each.finish_reason for each in answers]
    assert reasons.count("length") == 160
    assert 20 <= reasons.count("cancelled") == len(reasons) - 160


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_until_a_client_hangs_up(tiny, answers, monkeypatch, stream):
    monkeypatch.setattr(worker, "MOST_UNFINISHED", 3)
    with contextlib.closing(tiny.send("completions", LONG | {"n": 2, "stream": stream})):
        tiny.wait_for_unfinished(2)
        status, body = tiny.ask("completions", {"prompt": "b", "n": 2})
        assert (status, body["error"]["type"]) == (429, "rate_limit_error")
    tiny.wait_for_unfinished(0)
    assert [each.finish_reason for each in answers] == ["cancelled"] * 2
    assert tiny.ask("completions", {"prompt": "b", "n": 3})[0] == 200


def test_open_requests_are_told_when_the_server_stops(serving, tiny_model, answers):
    with serving(tiny=tiny_model()) as running:
        whole, stream = (running.send("completions", LONG | {"stream": each}) for each in (False, True))
        running.wait_for_unfinished(2)
    with contextlib.closing(whole), contextlib.closing(stream):
        assert whole.getresponse().status == 503
        last = stream.getresponse().read().split(b"data: ")[-1]
        assert json.loads(last)["error"]["message"] == "The server is stopping."
