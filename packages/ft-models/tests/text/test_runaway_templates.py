"""A template that loops or blows up is refused, and one that only has much to do is not."""

import os
import shutil

import pytest

from ft_models.errors import ModelError
from ft_models.text import load_tokenizer
from ft_models.text.template import ChatTemplate

ASKED = [{"role": "user", "content": "Hi"}]
GROW = "{%% set n = namespace(x=%s) %%}{%% for _ in range(99) %%}{%% set n.x = %s %%}{%% endfor %%}{{ n.x }}"


@pytest.mark.parametrize(
    "source",
    [
        "{% for _ in range(10 ** 12) %}{% endfor %}",
        "{% set r = range(9999) %}{% for _ in r %}{% for _ in r %}{% for _ in r %}{% endfor %}{% endfor %}{% endfor %}",
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% for _ in [1] recursive %}{{ loop([1, 2]) }}{% endfor %}",
        "{% macro f(s) %}{{ f(s + s) }}{% endmacro %}{{ f('a') }}",
        "{{ 'a' * 10 ** 11 }}",
        "{{ (['a' * 99999] * 99999) | join }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'a' | center(99999999999) }}",
        "{{ 'a'.ljust(99999999999) }}",
        "{{ '%99999999999d' % 1 }}",
        "{{ '{:99999999999}'.format(1) }}",
        "{% set s = 'a' * 999999 %}{{ s | replace('a', s) }}",
        "{% set s = 'a' * 999999 %}{{ s.join(s) }}",
        "{% set s = 'a' * 999999 %}{% set t %}{% for _ in range(90000) %}{{ s }}{% endfor %}{% endset %}",
        GROW % ("'a'", "n.x ~ n.x"),
        GROW % ("'a'", "[n.x, n.x]"),
        GROW % ("3", "n.x * n.x"),
        GROW % ("'\"'", "n.x | tojson"),
    ],
)
def test_a_runaway_template_is_refused(source):
    with pytest.raises(ModelError, match=r"The chat template .* chat_template"):
        ChatTemplate({"default": source}, {}).render(ASKED)


def test_a_long_conversation_may_take_long():
    source = (
        "{% set n = namespace(text='') %}{% for message in messages %}{% for _ in messages %}{% endfor %}"
        "{% set n.text = n.text + message.content | replace('a', 'b') %}{% endfor %}{{ n.text }}"
    )
    messages = [{"role": "user", "content": "a" * 1500}] * 1000
    assert ChatTemplate({"default": source}, {}).render(messages) == "b" * 1_500_000


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
@pytest.mark.parametrize("name", ["chat_template.jinja", "tokenizer_config.json", "chosen.jinja"])
def test_a_pipe_as_the_template_is_refused(name, tiny_model, tmp_path):
    pipe = shutil.copytree(tiny_model(), tmp_path / "model") / name
    pipe.unlink(missing_ok=True)
    os.mkfifo(pipe)
    with pytest.raises(ModelError, match=r"not a regular file|neither a file"):
        load_tokenizer(pipe.parent, chat_template=pipe if name == "chosen.jinja" else None)
