"""`response_format`: answers that are held to a JSON Schema."""

import functools
import json
from typing import Any

import ft_models
from ft_recipes.errors import InputError
from ft_recipes.inference.json_schema import JsonSchema
from ft_recipes.serving.errors import ApiError
from ft_recipes.serving.parameters import ChatParameters

_SAID = "ProbeSaid"


def schema_of(asked: ChatParameters, tokenizer: ft_models.Tokenizer) -> JsonSchema | None:
    """None for free text. Raises ApiError."""
    wish = asked.response_format
    if wish and (wish.type == "json_schema") != (wish.json_schema is not None):
        raise ApiError("json_schema and the type json_schema need each other.", "response_format")
    if wish is None or wish.type == "text":
        return None
    if asked.tools and asked.tool_choice != "none":
        raise ApiError("An answer that must be JSON cannot call tools. Keep one of them.", "response_format")
    if asked.chat_template_kwargs.get(switch := tokenizer.thinking_switch or "") is True:
        raise ApiError(f"An answer that must be JSON has no thought. Remove {switch}.", "response_format")
    schema = wish.json_schema.definition if wish.json_schema else {"type": "object"}
    try:
        return _compiled(json.dumps(schema), tokenizer)
    except InputError as error:
        raise ApiError(str(error), "response_format") from None


def lead_in(tokenizer: ft_models.Tokenizer, template_kwargs: dict[str, Any]) -> list[int]:
    """What the model would write before an answer with no thought, which a schema forbids. Raises ChatError."""
    turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _SAID}]
    rendered = tokenizer.render_question(turns, template_kwargs=template_kwargs)
    return tokenizer.encode(rendered.text[rendered.targets[-1][0] :].partition(_SAID)[0])


@functools.lru_cache(maxsize=4)
def _compiled(schema: str, tokenizer: ft_models.Tokenizer) -> JsonSchema:
    """Each reads the whole vocabulary, and a client usually sends the same one again."""
    return JsonSchema(json.loads(schema), tokenizer)
