"""What a client may ask for, and the limits on it."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
import pydantic_core
from pydantic import BeforeValidator, Field

from ft_recipes.data.records import quoted
from ft_recipes.errors import did_you_mean
from ft_recipes.serving.errors import ApiError

MOST_BODY_BYTES = 2 * 2**20
MOST_ANSWERS = 128
"""Of one request: its prompts times `n`."""
_MOST_TOP_LOGPROBS = 20


def _texts(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _prompts(value: Any) -> Any:
    is_ids = isinstance(value, list) and value and isinstance(value[0], int)
    return [value] if is_ids else _texts(value)


class _Strict(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", strict=True)


class _StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class _JsonSchema(_Strict):
    name: str = ""
    description: str | None = None
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None


class _ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None


class Parameters(_Strict):
    # ft does not have these. Many clients always send them, with the value that asks for nothing.
    neutral: ClassVar[dict[str, Any]] = {"frequency_penalty": 0, "presence_penalty": 0, "logit_bias": {}}

    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1, le=MOST_ANSWERS)
    temperature: float = Field(1, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=1, lt=2**31)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=256)]],
        Field(max_length=16),
        BeforeValidator(_texts),
    ] = []
    stream: bool = False
    stream_options: _StreamOptions | None = None
    user: str | None = None
    """The client's own label, which changes no answer at OpenAI either."""

    @classmethod
    def read(cls, body: bytes) -> Self:
        """Raises ApiError."""
        try:
            given = pydantic_core.from_json(body, allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(f"The body is not valid JSON: {error}.") from None
        if not isinstance(given, dict):
            raise ApiError("The body must be a JSON object.")
        given = {name: value for name, value in given.items() if value is not None}
        for name, neutral in cls.neutral.items():
            if given.pop(name, neutral) != neutral:
                raise unsupported(f"{name} can only be {json.dumps(neutral)} here. Remove it.", name)
        if unknown := next((name for name in given if name not in cls.model_fields), None):
            advice = did_you_mean(unknown[:60], cls.model_fields, "Remove it.")
            raise unsupported(f"ft has no parameter {quoted(unknown)} here. {advice}", unknown[:60])
        try:
            parameters = cls.model_validate(given)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"]))
            raise ApiError(f"{place:.200}: {first['msg']}.", str(first["loc"][0])) from None
        parameters.check()
        return parameters

    @property
    def answers(self) -> int:
        return self.n

    @property
    def listed(self) -> int | None:
        """How many of the likeliest tokens to list at each place. None for no log-probabilities at all."""
        raise NotImplementedError

    def check(self) -> None:
        if self.stream_options and not self.stream:
            raise ApiError("stream_options needs stream: true.", "stream_options")
        if self.answers > MOST_ANSWERS:
            raise ApiError(
                f"This asks for {self.answers:,} answers, and the limit is {MOST_ANSWERS}. Send several requests.",
                "prompt",
            )


class TextParameters(Parameters):
    neutral: ClassVar[dict[str, Any]] = Parameters.neutral | {"echo": False, "best_of": 1, "suffix": ""}

    prompt: Annotated[list[str | list[int]], Field(min_length=1), BeforeValidator(_prompts)]
    logprobs: int | None = Field(None, ge=0, le=_MOST_TOP_LOGPROBS)

    @property
    def answers(self) -> int:
        return self.n * len(self.prompt)

    @property
    def listed(self) -> int | None:
        return self.logprobs


class ChatParameters(Parameters):
    neutral: ClassVar[dict[str, Any]] = Parameters.neutral | {
        "parallel_tool_calls": True,
        "store": False,
        "modalities": ["text"],
    }

    messages: list[dict[str, Any]] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=_MOST_TOP_LOGPROBS)
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none"] = "auto"
    response_format: _ResponseFormat | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}

    @property
    def listed(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def check(self) -> None:
        super().check()
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs: true.", "top_logprobs")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ApiError("max_tokens and max_completion_tokens differ. Keep one.", "max_tokens")


def unsupported(message: str, name: str) -> ApiError:
    return ApiError(message, name, code="unsupported_parameter")
