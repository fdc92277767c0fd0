import shutil

import huggingface_hub
from huggingface_hub.utils import filter_repo_objects

import ft_models

TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
TOOLS = [{"type": "function", "function": {"name": "ring_bell", "parameters": {}}}]


def test_a_hub_model_brings_its_tool_template_and_no_other_subfolder(tiny_model, tmp_path, monkeypatch):
    published = shutil.copytree(tiny_model(), tmp_path / "published")
    extra = {
        "chat_template.jinja": TURNS,
        "additional_chat_templates/tool_use.jinja": "{{ tools | tojson }}" + TURNS,
        "onnx/config.json": "{}",
        "model-fp8/model.safetensors": "",
        "original/tokenizer.model": "",
    }
    for name, text in extra.items():
        (published / name).parent.mkdir(exist_ok=True)
        (published / name).write_text(text)

    def download(repository, **patterns):
        names = [file.relative_to(published).as_posix() for file in published.rglob("*") if file.is_file()]
        for name in filter_repo_objects(names, **patterns):
            (tmp_path / "snapshot" / name).parent.mkdir(exist_ok=True, parents=True)
            shutil.copy(published / name, tmp_path / "snapshot" / name)
        return tmp_path / "snapshot"

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    folder = ft_models.model_folder("owner/name", weights=False)
    prompt = ft_models.load_tokenizer(folder).render_prompt([{"role": "user", "content": "Noon."}], TOOLS)
    assert "ring_bell" in prompt
    assert ft_models.model_folder("owner/name") == folder
    assert [path.name for path in folder.iterdir() if path.is_dir()] == ["additional_chat_templates"]
