"""Loading and saving tokenizers."""

import json
import os
import stat

import pytest
import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from ft_models.errors import ModelError
from ft_models.text import ChatError, load_tokenizer

CHAT = [{"role": "user", "content": "List 2024:"}, {"role": "assistant", "content": "List:\n\n1. a"}]


def echoing(name):
    return name + "{% for m in messages %}{{ m.content }}</s>{% endfor %}"


def ids_of(tokenizer, rendered):
    return tokenizer.encode_rendered([rendered])[0].ids.tolist()


def test_smollm_has_the_published_ids_and_its_end_of_turn(smollm):
    tokenizer = load_tokenizer(smollm)
    reference = PreTrainedTokenizerFast.from_pretrained(smollm)
    (encoded,) = tokenizer.encode_rendered([tokenizer.render_chat(CHAT)])

    assert encoded.ids.tolist() == reference.apply_chat_template(CHAT)["input_ids"]
    # The pad token is this terminator too.
    trained = reference.convert_ids_to_tokens(encoded.ids[encoded.targets].tolist())
    assert trained == ["List", ":", "ĊĊ", "1", ".", "Ġa", "<|im_end|>"]
    assert tokenizer.stop_ids == {reference.pad_token_id}
    assert tokenizer.vocab_size == len(reference)
    prompt = reference.apply_chat_template(CHAT[:1], add_generation_prompt=True)["input_ids"]
    assert tokenizer.encode_prompt(CHAT[:1]) == prompt


def test_transformers_reads_what_is_saved_with_the_same_ids(smollm, tmp_path):
    tokenizer = load_tokenizer(smollm)
    previous = os.umask(0o027)
    try:
        tokenizer.save(tmp_path)
    finally:
        os.umask(previous)

    expected = ids_of(tokenizer, tokenizer.render_chat(CHAT))
    assert AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(CHAT)["input_ids"] == expected
    assert {stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()} == {0o640}


def test_a_base_model_gets_a_plain_template_that_is_saved(tokenizer_folder, tmp_path):
    tokenizer = load_tokenizer(tokenizer_folder(None))
    rendered = tokenizer.render_chat(CHAT)
    assert not tokenizer.has_chat_template
    assert rendered.text == "<s>### User:\nList 2024:\n\n### Assistant:\nList:\n\n1. a</s>\n\n"
    assert [rendered.text[slice(*span)] for span in rendered.targets] == ["List:\n\n1. a</s>"]

    tokenizer.save(tmp_path)
    saved = AutoTokenizer.from_pretrained(tmp_path)
    assert saved.apply_chat_template(CHAT)["input_ids"] == ids_of(tokenizer, rendered)
    assert load_tokenizer(tmp_path).has_chat_template


def test_padding_and_truncation_in_the_file_are_ignored(tokenizer_folder):
    folder = tokenizer_folder(None)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    expected = backend.encode("A sentence", add_special_tokens=False).ids
    backend.enable_truncation(3)
    backend.enable_padding(length=50)
    backend.save(str(folder / "tokenizer.json"))
    assert load_tokenizer(folder).encode("A sentence") == expected


def test_a_text_gets_the_published_start_and_one_end(tokenizer_folder):
    folder = tokenizer_folder(None)
    tokenizer = load_tokenizer(folder)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    (encoded,) = tokenizer.encode_rendered([tokenizer.render_text("Yes")])

    assert encoded.ids.tolist() == [*backend.encode("Yes").ids, backend.token_to_id("</s>")]
    assert encoded.targets.tolist() == [False] + [True] * (len(encoded.ids) - 1)
    assert tokenizer.decode(ids_of(tokenizer, tokenizer.render_text("<s>Yes</s>"))) == "<s>Yes</s>"


def test_the_newest_kind_of_template_file_wins(tokenizer_folder):
    folder = tokenizer_folder(echoing("config"))
    fingerprints = {load_tokenizer(folder).fingerprint}
    for file, content, start in [
        ("chat_template.json", json.dumps({"chat_template": echoing("json")}), "json"),
        ("chat_template.jinja", echoing("jinja"), "jinja"),
    ]:
        (folder / file).write_text(content)
        assert load_tokenizer(folder).render_chat(CHAT).text.startswith(start)
        fingerprints.add(load_tokenizer(folder).fingerprint)
    assert len(fingerprints) == 3


def test_named_templates_survive_saving(tokenizer_folder, tmp_path):
    with_tools = echoing("{{ tools[0].function.name }}")
    named = [{"name": "default", "template": echoing("plain")}, {"name": "tool_use", "template": with_tools}]
    load_tokenizer(tokenizer_folder(named)).save(tmp_path)
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.render_chat(CHAT).text.startswith("plain")
    assert tokenizer.render_chat(CHAT, [{"function": {"name": "search"}}]).text.startswith("search")


def test_stop_ids_come_from_the_configs_and_the_template(tokenizer_folder, real_template):
    folder = tokenizer_folder(real_template("gemma"), eos_token={"content": "</s>"})
    encode = load_tokenizer(folder).encode
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": encode("<|end|>")}))
    assert load_tokenizer(folder).stop_ids == set(encode("</s><end_of_turn><|end|>"))


def test_the_date_in_a_template_is_fixed(tokenizer_folder):
    tokenizer = load_tokenizer(tokenizer_folder(echoing("{{ strftime_now('%Y-%m-%d') }}")))
    assert tokenizer.render_chat(CHAT).text.startswith("2024-07-26")


def test_a_template_cannot_reach_python(tokenizer_folder, tmp_path):
    escape = f"{{{{ cycler.__init__.__globals__.os.mkdir('{tmp_path}/made') }}}}"
    with pytest.raises(ChatError, match="unsafe"):
        load_tokenizer(tokenizer_folder(echoing(escape))).render_chat(CHAT)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("file", "content", "complaint"),
    [
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", "{}", "cannot be read"),
        ("tokenizer_config.json", "{", "cannot be read"),
        ("tokenizer_config.json", "{}", "eos_token"),
        ("chat_template.jinja", "{% for %}", "not valid Jinja"),
        ("chat_template.json", '{"chat_template": [{"name": "rag", "template": "x"}]}', "named default"),
    ],
)
def test_broken_folders(file, content, complaint, tokenizer_folder):
    folder = tokenizer_folder(None)
    if content is None:
        (folder / file).unlink()
    else:
        (folder / file).write_text(content)
    with pytest.raises(ModelError, match=complaint):
        load_tokenizer(folder)


def test_a_special_token_inside_a_text_is_reported(tokenizer_folder):
    tokenizer = load_tokenizer(tokenizer_folder(None))
    assert "special tokens" in tokenizer.render_text("Was <s>ten</s>, now five").notes[0]
    assert not tokenizer.render_text("<s>Yes</s>\n").notes


def test_an_end_token_known_only_by_its_id_is_saved(tokenizer_folder, tmp_path):
    (end,) = load_tokenizer(tokenizer_folder(None)).stop_ids
    folder = tokenizer_folder(None, eos_token=None)
    (folder / "config.json").write_text(json.dumps({"eos_token_id": end}))
    load_tokenizer(folder).save(tmp_path)
    assert "1. a</s>" in AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(CHAT, tokenize=False)
