"""`chat_template` and `added_tokens`, and the templates of models with images or with none."""

import json
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from ft_models import ModelError
from ft_models.text import TEMPLATE_NAMES, ChatError, load_tokenizer


def say(role, content, **more):
    return {"role": role, "content": content, **more}


CHAT = [say("user", "One?"), say("assistant", "Yes"), say("user", "Two?"), say("assistant", "No")]
SYSTEM = say("system", "Be brief.")


def targets(tokenizer, messages):
    rendered = tokenizer.render_chat(messages)
    return [rendered.text[start:end] for start, end in rendered.targets]


def description_of(repository):
    return Path(snapshot_download(repository, allow_patterns=["*.json"], ignore_patterns=["*/*"]))


@pytest.mark.parametrize(
    ("name", "real"),
    [
        ("chatml", "smollm2"),
        ("gemma", "gemma3"),
        ("llama3", "llama3"),
        ("mistral", "mistral"),
        ("phi", "phi3"),
    ],
)
def test_a_named_template_writes_what_the_family_does(name, real, real_template, tokenizer_folder):
    folder = tokenizer_folder(real_template(real))
    named, theirs = load_tokenizer(folder, chat_template=name), load_tokenizer(folder)
    for messages in [[SYSTEM, *CHAT]] if name == "chatml" else [CHAT, [SYSTEM, *CHAT]]:
        ours, expected = (each.render_prompt(messages[:-1]).removeprefix("<s>") for each in (named, theirs))
        # Mistral's releases differ in the spaces around their tokens.
        assert ours.strip() == expected.strip().replace("</s> [", "</s>[")
        assert targets(named, messages) == targets(theirs, messages)
    assert named.stop_ids == theirs.stop_ids


@pytest.mark.parametrize("name", [name for name in TEMPLATE_NAMES if name != "none"])
def test_a_named_template_is_saved_and_loses_no_turn(name, tokenizer_folder, tmp_path):
    folder = tokenizer_folder(None)
    tokenizer = load_tokenizer(folder, chat_template=name)
    tokenizer.save(tmp_path)
    prompt = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(CHAT[:3], add_generation_prompt=True)
    assert prompt["input_ids"] == tokenizer.encode_prompt(CHAT[:3])
    assert [turn.strip().partition("<")[0] for turn in targets(tokenizer, CHAT)] == ["Yes", "No"]
    assert tokenizer.fingerprint != load_tokenizer(folder).fingerprint
    try:
        assert "Result" in tokenizer.render_chat([*CHAT[:2], say("tool", "Result"), CHAT[3]]).text
    except ChatError:
        assert name in ("alpaca", "gemma", "mistral")


def test_a_template_from_a_file(tiny_model, tmp_path):
    source = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
    (tmp_path / "mine.jinja").write_text(source)
    (tmp_path / "other.json").write_text(json.dumps({"chat_template": source}))
    first, second = (load_tokenizer(tiny_model(), chat_template=path) for path in sorted(tmp_path.iterdir()))
    assert first.render_chat(CHAT[:2]).text == "user: One?<|im_end|>assistant: Yes<|im_end|>"
    assert first.fingerprint == second.fingerprint


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"chat_template": "chatlm"}, "Did you mean chatml"),
        ({"chat_template": "{{ x }}" * 100}, "neither a file nor a known name"),
        ({"chat_template": Path(json.__file__)}, "holds no chat template"),
        ({"chat_template": "gemma"}, "added_tokens=.*<start_of_turn>.*<end_of_turn>"),
        ({"added_tokens": ["<a>", "<a>"]}, "listed twice"),
        ({"added_tokens": [" "]}, "blank"),
        ({"added_tokens": ["é"]}, "spells another text"),
        ({"added_tokens": "<a>"}, "Write a list"),
    ],
)
def test_wrong_settings(options, complaint, tiny_model):
    with pytest.raises(ModelError, match=complaint):
        load_tokenizer(tiny_model(), **options)


def test_added_tokens_take_the_next_ids_and_are_saved(tiny_model, tmp_path):
    plain = load_tokenizer(tiny_model())
    tokens = ["<start_of_turn>", "<|im_end|>", "<end_of_turn>", "<fact>"]
    tokenizer = load_tokenizer(tiny_model(), chat_template="gemma", added_tokens=tokens)
    assert tokenizer.added_tokens == {
        index: tuple(plain.encode(token)) for index, token in zip([259, 258, 260, 261], tokens, strict=True)
    }
    assert 260 in tokenizer.stop_ids

    tokenizer.save(tmp_path)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    ids = theirs("a<fact><end_of_turn>").input_ids
    assert ids == tokenizer.encode("a<fact><end_of_turn>") == [*plain.encode("a"), 261, 260]
    assert theirs.decode(ids, skip_special_tokens=True) == "a<fact>"
    assert load_tokenizer(tmp_path).stop_ids == tokenizer.stop_ids


def test_gpt2():
    folder = description_of("openai-community/gpt2")
    tokenizer, theirs = load_tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    (encoded,) = tokenizer.encode_rendered([tokenizer.render_text("Hello,  world\n\n1. é")])
    assert encoded.ids.tolist() == [*theirs("Hello,  world\n\n1. é").input_ids, theirs.eos_token_id]
    assert targets(tokenizer, CHAT) == ["Yes<|endoftext|>", "No<|endoftext|>"]


@pytest.fixture(scope="module")
def smolvlm():
    folder = description_of("HuggingFaceTB/SmolVLM-256M-Instruct")
    return folder, load_tokenizer(folder), AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("asking", ["<image>One?", "One?<image>", "<image>", "<image>or<image>", "One?"])
def test_smolvlm_gets_images_as_parts(asking, smolvlm):
    folder, tokenizer, theirs = smolvlm
    messages = [say("user", asking, image_token="<image>"), *CHAT[1:]]

    def parts(text):
        pieces = filter(None, text.replace("<image>", "|<image>|").split("|"))
        return [
            {"type": "image"} if piece == "<image>" else {"type": "text", "text": piece} for piece in pieces
        ]

    expected = theirs.apply_chat_template(
        [say(message["role"], parts(message["content"])) for message in messages],
        chat_template=json.loads((folder / "chat_template.json").read_bytes())["chat_template"],
    )
    rendered = tokenizer.render_chat(messages)
    (encoded,) = tokenizer.encode_rendered([rendered])
    assert encoded.ids.tolist() == expected["input_ids"]
    assert (
        tokenizer.decode(encoded.ids[encoded.targets].tolist())
        == " Yes<end_of_utterance> No<end_of_utterance>"
    )
    assert not rendered.notes


def test_any_value_survives_as_a_default_of_the_saved_template(template_tokenizer, tmp_path):
    (tmp_path / "t.jinja").write_text(
        "\n{{ extra | tojson }}{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    extra = {"text": 'a "b" \\n {{ c }} %} é 🙂\n', "more": [None, True, 1.5, {"deep": {}}]}
    options = {"chat_template": tmp_path / "t.jinja", "chat_template_kwargs": {"extra": extra}}
    load_tokenizer(template_tokenizer("qwen3"), **options).save(tmp_path / "saved")

    prompt = load_tokenizer(tmp_path / "saved").render_prompt([say("user", "Hi")])
    assert prompt == "\n" + json.dumps(extra, ensure_ascii=False) + "Hi"
