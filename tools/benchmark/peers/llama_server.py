"""llama.cpp's server as a peer in generation, on loopback."""

import contextlib
import json
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

_START_SECONDS = 120


@contextlib.contextmanager
def llama_server(
    model: Path, slots: int, context: int
) -> Iterator[Callable[[list[list[int]], int], list[list[int]]]]:
    """Gives a function from prompts and a number of tokens to greedy answers. The model is exported as f16."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path: str, body: object = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        with direct.open(f"http://127.0.0.1:{port}/{path}", data) as reply:
            return json.load(reply)

    with tempfile.TemporaryDirectory() as folder:
        export = ["export", str(model), "--format=gguf", f"--output={folder}/f16"]
        subprocess.run([sys.executable, "-m", "ft_cli", *export], check=True, stdout=sys.stderr)
        (file,) = Path(folder).rglob("*.gguf")
        options = {
            "-m": file,
            "--port": port,
            "-np": slots,
            "-c": slots * context,
            "-t": torch.get_num_threads(),
        }
        command = [
            "llama-server",
            "--log-disable",
            "--cache-ram",
            "0",
            *(str(w) for each in options.items() for w in each),
        ]
        with subprocess.Popen(command, stdout=sys.stderr) as server:

            def generate(prompts: list[list[int]], tokens: int) -> list[list[int]]:
                server.send_signal(signal.SIGCONT)
                greedy = {"temperature": 0, "top_k": 1, "ignore_eos": True, "return_tokens": True}
                # Without `cache_prompt`, a later turn does not find its prompts already computed.
                replies = ask(
                    "completion", {"prompt": prompts, "n_predict": tokens, "cache_prompt": False, **greedy}
                )
                server.send_signal(signal.SIGSTOP)  # Its threads would spin during the others' turns.
                return [reply["tokens"] for reply in (replies if isinstance(replies, list) else [replies])]

            try:
                deadline = time.monotonic() + _START_SECONDS
                while not _answers(ask):
                    if server.poll() is not None or time.monotonic() > deadline:
                        raise SystemExit("llama-server did not start.")
                    time.sleep(0.2)
                yield generate
            finally:
                server.kill()


def _answers(ask: Callable[[str], object]) -> bool:
    try:
        return bool(ask("health"))
    except urllib.error.URLError:
        return False
