"""Chat templates, rendered in a sandbox with the helpers that published templates expect."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, meta, nodes, parser

from ft_models.errors import ModelError
from ft_models.text import sandbox

Message = Mapping[str, Any]
Kwargs = Mapping[str, Any]
"""Variables for a template, such as `enable_thinking`."""

_FROM_THE_CONVERSATION = {"messages", "tools", "add_generation_prompt"}

# With the real date, a run resumed tomorrow would train on other tokens. Llama 3 falls back on this one.
_TODAY = datetime(2024, 7, 26)

_PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '### ' + message.role | capitalize + ':\\n' + message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n\\n' }}"
    "{% endfor %}"
    "{{ '### Assistant:\\n' if add_generation_prompt }}"
)


class ChatError(ValueError):
    """The chat template cannot render a conversation faithfully. The message names the cause and the fix."""


def default_template(start_of_text: str) -> str:
    """A template for base models. Its headers are ordinary words, since their chat tokens are untrained."""
    return start_of_text + _PLAIN_TEMPLATE


def with_defaults(source: str, defaults: Kwargs) -> str:
    """A template that takes these values unless it is given others, in whichever program renders it."""
    lines = (
        f"{{% if {name} is not defined %}}{{% set {name} = {_literal(value)} %}}{{% endif %}}\n"
        for name, value in defaults.items()
    )
    return "".join(lines) + source


def _literal(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_literal, value)) + "]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


class ChatTemplate:
    """A model's template, or its pair of templates for conversations without and with tools."""

    def __init__(self, sources: Mapping[str, str], token_names: Mapping[str, str]) -> None:
        environment = sandbox.BoundedEnvironment(
            {"tojson": _to_json, "from_json": json.loads},
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_GenerationTag, ext.loopcontrols],
        )
        environment.globals.update(token_names, raise_exception=_refuse, strftime_now=_TODAY.strftime)
        try:
            self._templates = {name: environment.metered(source) for name, source in sources.items()}
            read = [meta.find_undeclared_variables(environment.parse(text)) for text in sources.values()]
        except (jinja2.TemplateSyntaxError, RecursionError, SyntaxError) as error:
            raise ModelError(
                f"The chat template is not valid Jinja ({error}). "
                "Mend it, or choose another with chat_template."
            ) from error
        self.source = "\n".join(sources.values())
        self.variables = set().union(*read) - _FROM_THE_CONVERSATION
        """The names that kwargs can set."""

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Message] = (),
        kwargs: Kwargs | None = None,
        *,
        prompt: bool = False,
    ) -> str:
        """With `prompt`, the text ends where the assistant is to start writing."""
        template = self._templates["tool_use" if tools and "tool_use" in self._templates else "default"]
        conversation = {
            "messages": list(messages),
            "tools": list(tools) or None,
            "add_generation_prompt": prompt,
        }
        try:
            return sandbox.render(template, {**(kwargs or {}), **conversation})
        # Not a ChatError, after which the next row would be tried at the same cost.
        except sandbox.Runaway as error:
            raise ModelError(
                f"The chat template {error}. Mend it, or choose another with chat_template."
            ) from None
        # A template is a program, and may fail in any way.
        except Exception as error:
            raise ChatError(
                f"the model's chat template refuses this conversation ({error}). "
                "Change the conversation, or set chat_template to one that accepts it."
            ) from error


class _GenerationTag(ext.Extension):
    """Lets `{% generation %}` blocks through. Masks do not rely on them."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)
