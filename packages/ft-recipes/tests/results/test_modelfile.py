"""A chat template translated into Ollama's Go template."""

import importlib.resources
import json
import os
import shutil
import subprocess

import pytest

import ft_models
from ft_recipes.results.export.modelfile import modelfile


def test_a_template_that_go_cannot_follow_is_left_out(tiny_model, tmp_path, caplog):
    template = tmp_path / "numbered.jinja"
    template.write_text(
        "{% for m in messages %}{{ loop.index }} {{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}{{ messages | length + 1 }} assistant\n{% endif %}"
    )
    text = modelfile(ft_models.load_tokenizer(tiny_model(), chat_template=template), "a.gguf", 4096, [])
    assert "TEMPLATE" not in text
    assert "no TEMPLATE" in caplog.text


RENDER_IN_GO = """
package main
import ("encoding/json"; "os"; "strings"; "text/template")
func main() {
    var cases []map[string]any
    var texts = json.NewEncoder(os.Stdout)
    if err := json.NewDecoder(os.Stdin).Decode(&cases); err != nil { panic(err) }
    for _, values := range cases {
        var text strings.Builder
        parsed := template.Must(template.New("").Parse(values["Template"].(string)))
        if err := parsed.Execute(&text, values); err != nil { panic(err) }
        texts.Encode(text.String())
    }
}
"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("go"), reason="go is not on PATH")
def test_the_modelfiles_template_writes_the_same_prompts_in_go(tiny_model, tmp_path):
    published = importlib.resources.files("trl") / "chat_templates"
    awkward = tmp_path / "awkward.jinja"
    awkward.write_text(
        """{% for m in messages %}{{ '{{"' + m.role + '""\" ' + m.content }}<|im_end|>{% endfor %}"""
        """{{ '{{"assistant""\" ' if add_generation_prompt }}"""
    )
    turns = [{"role": role, "content": f"{role} says"} for role in ("system", "user", "assistant", "user")]
    cases, expected = [], []
    for template in (
        None,
        awkward,
        *(published / f"{name}.jinja" for name in ("llama3", "qwen2_5", "qwen3", "phi3")),
    ):
        tokenizer = ft_models.load_tokenizer(tiny_model(), chat_template=template)
        source = modelfile(tokenizer, "a.gguf", 4096, []).split('"""')[1]
        for messages in (turns, turns[1:], turns[1:2]):
            given = [{"Role": message["role"], "Content": message["content"]} for message in messages]
            cases.append(
                {"Template": source, "System": "system says" * (messages is turns), "Messages": given}
            )
            expected.append(tokenizer.render_prompt(messages))
        system = 'a\u200cb\u00a0"""\\n\U000e0067{{'
        source = modelfile(tokenizer, "a.gguf", 4096, [], system).split('"""')[1]
        cases.append({"Template": source, "System": "", "Messages": given})
        expected.append(tokenizer.render_prompt([{"role": "system", "content": system}, turns[1]]))
    (tmp_path / "render.go").write_text(RENDER_IN_GO)
    offline = os.environ | {"GOTOOLCHAIN": "local", "GOPROXY": "off", "CGO_ENABLED": "0"}
    command = ["go", "run", tmp_path / "render.go"]
    done = subprocess.run(
        command, input=json.dumps(cases), capture_output=True, text=True, env=offline, check=True
    )
    assert list(map(json.loads, done.stdout.splitlines())) == expected
