"""An Ollama Modelfile, whose Go template is worked out from what the Jinja template writes."""

import json
import logging
import re
from collections.abc import Sequence
from typing import NamedTuple

import ft_models
from ft_models.text import ChatError

logger = logging.getLogger(__name__)

_LONGEST_DEFAULT_CONTEXT = 4096
_MARK = re.compile(r"Zq\d+qZ")


class _Layout(NamedTuple):
    """The text around the messages."""

    opening: str
    """Before the first user's text, when there is no system message."""
    around_system: tuple[str, str]
    before_answer: str
    before_question: str
    prompt: str


def modelfile(
    tokenizer: ft_models.Tokenizer,
    file_name: str,
    context: int,
    added_start: Sequence[int],
    system: str | None = None,
) -> str:
    """`added_start` are the tokens that Ollama itself puts before a prompt."""
    lines = [f"FROM ./{file_name}"]
    layout = _layout(tokenizer, tokenizer.decode(added_start))
    if layout is None:
        logger.warning(
            "The chat template has no simple equivalent in Ollama's syntax, so the Modelfile has no TEMPLATE. "
            "Check `ollama show --template` before relying on it."
        )
    else:
        lines.append(f'TEMPLATE """{_go_template(layout)}"""')
    # A Modelfile has no escapes, so a text that would end its string is left out.
    if system and '"""' in system:
        logger.warning("A Modelfile cannot hold the run's system prompt, which has three quotes in a row.")
    elif system:
        lines.append(f'SYSTEM """{system}"""')
    for stop in (tokenizer.decode([index]) for index in sorted(tokenizer.stop_ids)):
        if stop.isprintable() and '"' not in stop:
            lines.append(f'PARAMETER stop "{stop}"')
        else:
            logger.warning("A Modelfile cannot hold the stop token %r, so only the GGUF file names it.", stop)
    if context < _LONGEST_DEFAULT_CONTEXT:
        lines.append(f"PARAMETER num_ctx {context}")
    return "\n".join(lines) + "\n"


def _layout(tokenizer: ft_models.Tokenizer, added_start: str) -> _Layout | None:
    """None unless the same few texts make up chats of any length."""

    def gaps(*roles: str) -> list[str]:
        messages = [{"role": role, "content": f"Zq{index}qZ"} for index, role in enumerate(roles)]
        text = tokenizer.render_prompt(messages).removeprefix(added_start)
        if _MARK.findall(text) != [message["content"] for message in messages]:
            raise ChatError("the messages are repeated or out of order")
        return _MARK.split(text)

    exchanges = ("user", "assistant") * 2
    try:
        opening, before_answer, before_question, prompt = gaps("user", "assistant", "user")
        rest = [before_answer, before_question] * 2 + [prompt]
        if gaps("user") != [opening, prompt] or gaps(*exchanges, "user") != [opening, *rest]:
            return None
    except ChatError:
        return None
    try:
        before_system, after_system, *others = gaps("system", *exchanges, "user")
    except ChatError:
        others = []
    if others != rest:  # The template refuses a system message, or moves it: it opens the first question.
        before_system, after_system = opening, "\n\n"
    return _Layout(opening, (before_system, after_system), before_answer, before_question, prompt)


def _go_template(layout: _Layout) -> str:
    before_system, after_system = map(_literal, layout.around_system)
    return (
        f"{{{{ if .System }}}}{before_system}{{{{ .System }}}}{after_system}"
        f"{{{{ else }}}}{_literal(layout.opening)}{{{{ end }}}}"
        '{{ $last := "" }}{{ range .Messages }}'
        f'{{{{ if eq .Role "user" }}}}{{{{ if $last }}}}{_literal(layout.before_question)}{{{{ end }}}}'
        "{{ .Content }}{{ $last = .Role }}"
        f'{{{{ else if eq .Role "assistant" }}}}{_literal(layout.before_answer)}'
        "{{ .Content }}{{ $last = .Role }}{{ end }}{{ end }}"
        f'{{{{ if eq $last "user" }}}}{_literal(layout.prompt)}{{{{ end }}}}'
    )


def _literal(text: str) -> str:
    """Braces would start an action, and quotes might end the Modelfile's string."""
    if not re.search(r'[{"]', text):
        return text
    quoted = json.dumps(text, ensure_ascii=False)[1:-1].replace('\\"', "\\x22")
    return f'{{{{ "{quoted}" }}}}'
