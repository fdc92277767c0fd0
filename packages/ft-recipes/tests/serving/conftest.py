import contextlib
import http.client
import json
import threading
import time

import pytest


class Running:
    """A real server on loopback."""

    def __init__(self, server, listener, key):
        import openai

        self.server, self.port = server, listener.socket.getsockname()[1]
        self.client = openai.OpenAI(
            base_url=listener.url,
            api_key=key or "none",
            max_retries=0,
            timeout=60,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def send(self, path, body=None, **headers):
        """Returns the open connection."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        payload = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", f"/v1/{path}", payload, headers)
        return connection

    def ask(self, path, body=None, **headers):
        with contextlib.closing(self.send(path, body, **headers)) as connection:
            response = connection.getresponse()
            return response.status, json.loads(response.read())

    def wait_for_unfinished(self, count):
        engines, deadline = [each.engine for each in self.server.models.values()], time.monotonic() + 60
        while sum(each.unfinished for each in engines) != count or (
            not count and any(each.cached_tokens for each in engines)
        ):
            assert time.monotonic() < deadline
            time.sleep(0.002)


@pytest.fixture(scope="session")
def serving():
    @contextlib.contextmanager
    def serve(key=None, names=(), **folders):
        from ft_recipes.results import find_result
        from ft_recipes.serving import Listener, Server

        with Listener("127.0.0.1", 0, key, names) as listener:
            server = Server(
                {name: find_result(each) for name, each in folders.items()}, listener, device="cpu"
            )
            running, thread = Running(server, listener, key), threading.Thread(target=server.run)
            thread.start()
            try:
                with running.client:
                    yield running
            finally:
                server.stop()
                thread.join()

    return serve


@pytest.fixture(scope="module")
def tiny(serving, tiny_model):
    with serving(tiny=tiny_model()) as running:
        yield running
