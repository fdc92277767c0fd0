"""OpenAI's endpoints, as an ASGI application."""

import asyncio
import functools
import json
import secrets
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

import ft_models
from ft_recipes.data.records import quoted
from ft_recipes.inference import Speaker
from ft_recipes.serving.access import Listener
from ft_recipes.serving.choices import ChatChoice, Choice, TextChoice
from ft_recipes.serving.errors import ApiError
from ft_recipes.serving.models import Served
from ft_recipes.serving.parameters import MOST_BODY_BYTES, ChatParameters, Parameters, TextParameters
from ft_recipes.serving.prompts import chat_requests, text_requests
from ft_recipes.serving.reply_reader import ReplyReader
from ft_recipes.serving.worker import Job, Worker

_EVENT_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_PATHS = "GET /v1/models, POST /v1/chat/completions and POST /v1/completions"


class Api:
    def __init__(self, models: Mapping[str, Served], worker: Worker, listener: Listener) -> None:
        self._models, self._worker, self._listener, self._started = models, worker, listener, int(time.time())
        routes = [
            Route("/v1/models", self._list_models),
            Route("/v1/models/{name:path}", self._show_model),
            Route(
                "/v1/chat/completions", functools.partial(self._complete, ChatParameters), methods=["POST"]
            ),
            Route("/v1/completions", functools.partial(self._complete, TextParameters), methods=["POST"]),
        ]
        errors = (ApiError, HTTPException, ClientDisconnect, Exception)
        self._routed = Starlette(routes=routes, exception_handlers=dict.fromkeys(errors, _refusal))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        respond: ASGIApp = self._routed
        try:
            self._listener.check(scope)
        except ApiError as error:
            respond = _json(error.body, error.status)
        await respond(scope, receive, send)

    async def _list_models(self, _: Request) -> Response:
        return _json({"object": "list", "data": [self._described(name) for name in self._models]})

    async def _show_model(self, request: Request) -> Response:
        return _json(self._described(self._known(request.path_params["name"])))

    def _described(self, name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": self._started, "owned_by": "ft"}

    def _known(self, name: str | None) -> str:
        if name is None and len(self._models) == 1:
            return next(iter(self._models))
        choice = f"Name one of {', '.join(map(repr, self._models))}."
        if name is None:
            raise ApiError(f"The request names no model. {choice}", "model")
        if name not in self._models:
            raise ApiError(
                f"There is no model {quoted(name)}. {choice}", "model", status=404, code="model_not_found"
            )
        return name

    async def _complete(self, kind: type[Parameters], request: Request) -> ASGIApp:
        asked = kind.read(await _body(request))
        return functools.partial(self._answer, self._known(asked.model), asked)

    async def _answer(self, name: str, asked: Parameters, scope: Scope, receive: Receive, send: Send) -> None:
        speaker, engine = self._models[name]
        with self._worker.job(asked.answers, streams=asked.stream) as job:
            requests, choices = await run_in_threadpool(_prepare, speaker, asked)
            self._worker.start(job, engine, requests)
            completion = _Completion(name, asked, requests, choices, job)
            watcher = asyncio.create_task(_fail_on_hang_up(job, receive))
            try:
                if asked.stream:
                    await _send_events(completion.chunks(), send)
                else:
                    await _json(await completion.whole())(scope, receive, send)
            finally:
                watcher.cancel()


def _prepare(speaker: Speaker, asked: Parameters) -> tuple[list[ft_models.Request], Sequence[Choice]]:
    tokenizer, log_probs = speaker.tokenizer, asked.listed is not None
    if isinstance(asked, TextParameters):
        requests = text_requests(speaker, asked)
        return requests, [TextChoice(tokenizer, log_probs=log_probs) for _ in requests]
    assert isinstance(asked, ChatParameters)
    requests, chat = chat_requests(speaker, asked)
    reader = ReplyReader(tokenizer, chat, streams=asked.stream)
    return requests, [ChatChoice(tokenizer, reader, log_probs=log_probs) for _ in requests]


class _Completion:
    """A request's choices, in OpenAI's envelope."""

    def __init__(
        self,
        model: str,
        asked: Parameters,
        requests: Sequence[ft_models.Request],
        choices: Sequence[Choice],
        job: Job,
    ) -> None:
        self._asked, self._choices, self._changes = asked, choices, job.changes(len(choices))
        self._prompt_tokens = sum(len(request.prompt) for request in requests[:: asked.n])
        self._tokens = [0] * len(choices)
        prefix, kind = "cmpl", "text_completion"
        if isinstance(asked, ChatParameters):
            prefix, kind = "chatcmpl", "chat.completion" + ".chunk" * asked.stream
        identity = f"{prefix}-{secrets.token_hex(12)}"
        self._head = {"id": identity, "object": kind, "created": int(time.time()), "model": model}

    async def whole(self) -> dict[str, Any]:
        found = {}
        async for index, progress in self._changes:
            self._tokens[index] = progress.tokens
            found[index] = await run_in_threadpool(self._choices[index].whole, progress)
        choices = [{"index": index, **found[index]} for index in sorted(found)]
        return self._head | {"choices": choices, "usage": self._usage()}

    async def chunks(self) -> AsyncIterator[dict[str, Any]]:
        # OpenAI's client must meet the choices in their order.
        for index, choice in enumerate(self._choices):
            if piece := choice.opening():
                yield self._head | {"choices": [{"index": index, **piece}]}
        async for index, progress in self._changes:
            self._tokens[index] = progress.tokens
            if piece := self._choices[index].piece(progress):
                yield self._head | {"choices": [{"index": index, **piece}]}
        if self._asked.stream_options and self._asked.stream_options.include_usage:
            yield self._head | {"choices": [], "usage": self._usage()}

    def _usage(self) -> dict[str, int]:
        prompt, written = self._prompt_tokens, sum(self._tokens)
        return {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written}


async def _body(request: Request) -> bytes:
    too_large = ApiError(f"The body is over the limit of {MOST_BODY_BYTES // 2**20} MiB.", status=413)
    if int(request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > MOST_BODY_BYTES:
            raise too_large
    return bytes(body)


async def _fail_on_hang_up(job: Job, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    job.fail(_hung_up())


async def _send_events(chunks: AsyncIterator[dict[str, Any]], send: Send) -> None:
    async def event(data: str, more: bool = True) -> None:
        await send({"type": "http.response.body", "body": f"data: {data}\n\n".encode(), "more_body": more})

    await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
    try:
        async for chunk in chunks:
            await event(json.dumps(chunk))
    except ApiError as error:  # The status has been sent, so the error is the stream's last event.
        await event(json.dumps(error.body), more=False)
    else:
        await event("[DONE]", more=False)


async def _refusal(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(f"{error.detail}. This server has {_PATHS}.", status=error.status_code)
    elif isinstance(error, ClientDisconnect):
        error = _hung_up()
    elif not isinstance(error, ApiError):
        error = ApiError("The server failed. Its log has the cause.", status=500)
    return _json(error.body, error.status)


def _hung_up() -> ApiError:
    return ApiError("The client hung up.", status=499)


def _json(value: Any, status: int = 200) -> Response:
    """In ASCII, since a call's arguments may hold half a character."""
    return Response(json.dumps(value), status, media_type="application/json")
