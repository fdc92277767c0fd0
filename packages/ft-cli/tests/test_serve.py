import http.client
import importlib.util
import json
import os
import re
import signal
import socket

import pytest
from click.testing import CliRunner

import ft_models
from ft_cli.main import main


def refusal(*arguments):
    done = CliRunner().invoke(main, ["serve", *map(str, arguments)], env={"FT_API_KEY": None})
    assert (done.exit_code, done.stdout) == (2, "")
    return done.stderr


def test_it_serves_with_a_key_from_the_environment_until_ctrl_c(start, tiny_model):
    process = start("serve", tiny_model(), "--port", 0, env=os.environ | {"FT_API_KEY": "sesame"})
    port = int(re.search(r"http://127\.0\.0\.1:(\d+)/v1", opening := process.stderr.readline())[1])
    body = json.dumps({"model": str(tiny_model()), "prompt": "Hi", "max_tokens": 2})
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    for key, status in (("other", 401), ("sesame", 200)):
        connection.request("POST", "/v1/completions", body, {"Authorization": f"Bearer {key}"})
        response = connection.getresponse()
        assert response.status == status, response.read()
        response.read()
    process.send_signal(signal.SIGINT)
    assert (process.communicate(timeout=60), process.returncode) == (("", ""), 0)
    assert "sesame" not in opening
    connection.close()


def test_a_port_in_use_is_refused_before_weights_load(tiny_model, monkeypatch):
    monkeypatch.delattr(ft_models, "Weights")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "is in use" in refusal(tiny_model(), "--port", taken.getsockname()[1])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--host", "0.0.0.0"], "needs a key"),
        (["--api-key", ""], "empty"),
        (["--allow-host", "http://box"], "not a host's name"),
        (["twice", "twice"], "named twice"),
    ],
)
def test_bad_options_are_refused_before_it_listens(tiny_model, monkeypatch, options, words):
    monkeypatch.delattr(socket, "create_server")
    assert words in refusal(tiny_model(), *options)


def test_a_base_for_no_adapter_is_refused(tiny_model):
    assert "no effect" in refusal(tiny_model(), "--port", 0, "--base", tiny_model())


def test_a_missing_extra_is_named(tiny_model, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "pip install starlette uvicorn" in refusal(tiny_model())
