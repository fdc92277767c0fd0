"""An Ollama Modelfile, whose Go template is worked out from what the Jinja template writes."""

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
    chat_template: str = "",
) -> str:
    """`added_start` are the tokens that Ollama itself puts before a prompt. `chat_template` is the GGUF file's."""
    lines = [f"FROM ./{file_name}"]
    layout, ignored = _layout(tokenizer, tokenizer.decode(added_start)), _is_preferred(chat_template)
    # A Modelfile's strings have no escapes, and those of its template do.
    escaped = system if system and ('"""' in system or _loses_characters(system)) else None
    if layout is None:
        logger.warning(
            "The chat template has no simple equivalent in Ollama's syntax, so the Modelfile has no TEMPLATE. "
            "Check `ollama show --template` before relying on it."
        )
    else:
        lines.append(f'TEMPLATE """{_go_template(layout, escaped)}"""')
        if ignored:
            logger.warning(
                "The chat template has tools or thinking, so Ollama ignores the Modelfile's TEMPLATE and renders "
                "the GGUF file's own, with its own setting for thinking. OLLAMA_GO_TEMPLATE=1 makes it use TEMPLATE."
            )
    if system and not escaped:
        lines.append(f'SYSTEM """{system}"""')
    elif escaped and (layout is None or ignored):
        logger.warning(
            "A Modelfile's SYSTEM cannot hold the run's system prompt, which has %s. Send it with each chat.",
            next(
                (f"U+{ord(each):04X}" for each in escaped if _loses_characters(each)), "three quotes in a row"
            ),
        )
    for stop in (tokenizer.decode([index]) for index in sorted(tokenizer.stop_ids)):
        if stop.isprintable() and '"' not in stop:
            lines.append(f'PARAMETER stop "{stop}"')
        else:
            logger.warning("A Modelfile cannot hold the stop token %r, so only the GGUF file names it.", stop)
    if context < _LONGEST_DEFAULT_CONTEXT:
        lines.append(f"PARAMETER num_ctx {context}")
    return "\n".join(lines) + "\n"


def _loses_characters(text: str) -> bool:
    """Ollama's parser drops what is not printable, such as U+200C and U+00A0, but for tabs and line ends."""
    return not re.sub(r"[\t\r\n]", "", text).isprintable()


def _is_preferred(chat_template: str) -> bool:
    """Ollama looks for these words, and takes the template in which it finds more abilities."""
    return any(word in chat_template for word in ("tools", "tool_call", "</think>"))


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


def _go_template(layout: _Layout, default_system: str | None) -> str:
    before_system, after_system = map(_literal, layout.around_system)
    opening = default_system.join(layout.around_system) if default_system else layout.opening
    return (
        f"{{{{ if .System }}}}{before_system}{{{{ .System }}}}{after_system}"
        f"{{{{ else }}}}{_literal(opening)}{{{{ end }}}}"
        '{{ $last := "" }}{{ range .Messages }}'
        f'{{{{ if eq .Role "user" }}}}{{{{ if $last }}}}{_literal(layout.before_question)}{{{{ end }}}}'
        "{{ .Content }}{{ $last = .Role }}"
        f'{{{{ else if eq .Role "assistant" }}}}{_literal(layout.before_answer)}'
        "{{ .Content }}{{ $last = .Role }}{{ end }}{{ end }}"
        f'{{{{ if eq $last "user" }}}}{_literal(layout.prompt)}{{{{ end }}}}'
    )


def _literal(text: str) -> str:
    """Braces would start an action, and quotes might end the Modelfile's string."""
    if not re.search(r'[{"]', text) and not _loses_characters(text):
        return text
    quoted = "".join(each if each.isprintable() and each not in '"\\' else _escape(each) for each in text)
    return f'{{{{ "{quoted}" }}}}'


def _escape(character: str) -> str:
    code = ord(character)
    return "\\n" if character == "\n" else f"\\u{code:04x}" if code < 2**16 else f"\\U{code:08x}"
