"""tokenizer.model, against llama.cpp's cases and the libraries that such files were made for."""

import base64
import functools
import io
import json
import random
import shutil

import pytest
import sentencepiece
import tiktoken
from transformers import AutoTokenizer

from ft_models import ModelError
from ft_models.text import load_tokenizer

FRAGMENTS = [
    *"aeht .,'\n\t1é日🙂_-",
    "  ",
    "    ",
    "the",
    "ing",
    "'s",
    "Hello",
    "\r\n",
    "2024",
    "<b>",
    "Привет",
]


def random_texts(count, fragments=FRAGMENTS):
    generator = random.Random(0)
    return ["".join(generator.choices(fragments, k=generator.randint(1, 30))) for _ in range(count)]


def say(role, content):
    return {"role": role, "content": content}


@pytest.fixture(scope="module")
def published(shared_data):
    templates = {"llama2": "mistral", "llama3": "llama3"}
    return functools.cache(
        lambda name: load_tokenizer(shared_data / "tokenizers" / name, chat_template=templates[name])
    )


@pytest.fixture
def cases(shared_data):
    def read(name):
        folder = shared_data / "tokenizers" / name
        texts = (folder / "cases.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
        ids = [list(map(int, line.split())) for line in (folder / "cases.out").read_text().splitlines()]
        assert len(texts) == len(ids) == 46
        return texts, ids

    return read


@pytest.mark.parametrize("name", ["llama2", "llama3"])
def test_the_cases_encode_decode_and_survive_saving(name, published, cases, tmp_path):
    tokenizer, (texts, ids) = published(name), cases(name)
    assert [tokenizer.encode(text) for text in texts] == ids
    assert [tokenizer.decode(each) for each in ids] == texts

    tokenizer.save(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    assert [theirs(text).input_ids for text in texts] == [[tokenizer.bos_id, *each] for each in ids]
    chat = [say("user", "Hello there")]
    assert theirs.apply_chat_template(chat, add_generation_prompt=True)[
        "input_ids"
    ] == tokenizer.encode_prompt(chat)


def test_llama2_equals_sentencepiece(published, shared_data):
    theirs = sentencepiece.SentencePieceProcessor(str(shared_data / "tokenizers/llama2/tokenizer.model"))
    tokenizer, texts = published("llama2"), [*random_texts(500), *(" " * n + "a" for n in range(70))]
    assert [tokenizer.encode(text) for text in texts] == theirs.encode(texts)

    chat = [say("user", "Hi"), say("assistant", "Hello!")]
    (encoded,) = tokenizer.encode_rendered([tokenizer.render_chat(chat)])
    assert encoded.ids.tolist() == [1, *theirs.encode("[INST] Hi [/INST] Hello!"), 2]
    assert encoded.ids[encoded.targets].tolist() == [*theirs.encode("Hello!"), 2]


def test_llama3_equals_tiktoken(published, shared_data):
    from transformers.convert_slow_tokenizer import TikTokenConverter

    lines = (shared_data / "tokenizers/llama3/tokenizer.model").read_bytes().splitlines()
    ranks = {base64.b64decode(token): int(rank) for token, rank in map(bytes.split, lines)}
    theirs = tiktoken.Encoding(
        "", pat_str=TikTokenConverter().pattern, mergeable_ranks=ranks, special_tokens={}
    )
    tokenizer, texts = published("llama3"), random_texts(500)
    assert [tokenizer.encode(text) for text in texts] == [theirs.encode(text) for text in texts]

    (encoded,) = tokenizer.encode_rendered([tokenizer.render_chat([say("user", "a"), say("assistant", "b")])])
    assert encoded.ids[:4].tolist() == [128000, 128006, *theirs.encode("user"), 128007]
    assert encoded.ids[encoded.targets].tolist() == [*theirs.encode("b"), 128009]
    assert (tokenizer.stop_ids, tokenizer.vocab_size) == ({128001, 128009}, 128256)


@pytest.fixture
def trained(tmp_path):
    """Writes a small SentencePiece model, and returns the library's reader of it."""

    def train(**options):
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(random_texts(300)),
            model_writer=(model := io.BytesIO()),
            vocab_size=400,
            hard_vocab_limit=False,
            num_threads=1,
            minloglevel=2,
            **options,
        )
        (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
        return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())

    return train


VERBATIM = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "byte_fallback": True}


@pytest.mark.parametrize(
    "options",
    [
        {"model_type": "bpe"},
        {"model_type": "unigram"},
        {"model_type": "bpe", "user_defined_symbols": ["<b>", ".,"], **VERBATIM},
        # As in Gemma.
        {
            "model_type": "bpe",
            "user_defined_symbols": ["\n", "▁▁", "▁▁▁"],
            "add_dummy_prefix": False,
            **VERBATIM,
        },
    ],
)
def test_other_kinds_of_sentencepiece(options, trained, tmp_path):
    theirs, texts = trained(**options), random_texts(200, [*FRAGMENTS, "ﬁ", "Z"])
    tokenizer = load_tokenizer(tmp_path)
    assert [tokenizer.encode(text) for text in texts] == theirs.encode(texts)


def test_tokens_that_the_settings_add_keep_their_ids(trained, tmp_path):
    size = trained(model_type="bpe").vocab_size()
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<|user|>": size}))
    listed = {str(size + 5): {"content": "<|end|>", "special": True, "rstrip": True}}
    settings = {"added_tokens_decoder": listed, "eos_token": "<|end|>", "add_bos_token": False}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = load_tokenizer(tmp_path, added_tokens=["<new>"])
    tokenizer.save(tmp_path / "saved")

    text, ids = "<|user|><|end|> <new>", [size, size + 5, size + 6]
    assert tokenizer.encode(text) == AutoTokenizer.from_pretrained(tmp_path / "saved")(text).input_ids == ids
    assert tokenizer.stop_ids == {size + 5}


def test_without_legacy_only_the_start_gets_a_prefix(trained, tmp_path):
    theirs = trained(model_type="bpe", **VERBATIM)
    (tmp_path / "tokenizer_config.json").write_text('{"legacy": false}')
    assert load_tokenizer(tmp_path).encode("the</s> the") == [*theirs.encode("the"), 2, *theirs.encode("the")]


def test_tokenizer_json_wins(trained, tiny_model, tmp_path):
    trained()
    shutil.copytree(tiny_model(), tmp_path, dirs_exist_ok=True)
    assert load_tokenizer(tmp_path).fingerprint == load_tokenizer(tiny_model()).fingerprint


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "neither a SentencePiece nor a tiktoken"),
        (b"\n\xff\xff\x01cut", "neither a SentencePiece nor a tiktoken"),
        (b"\x80\x04a pickle", "neither a SentencePiece nor a tiktoken"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"IQ== 0\nIg==\n", "line 2"),
        (b"IQ== 0\nIg== 2\n", "gaps"),
        (b"IQ== 0\n", "some bytes"),
    ],
)
def test_a_broken_file_is_named(content, complaint, tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(content)
    with pytest.raises(ModelError, match=f"tokenizer.model cannot be read.*{complaint}"):
        load_tokenizer(tmp_path)
