"""Tokens decoded to text while they are generated."""

import shutil

import pytest

import ft_models


@pytest.mark.parametrize("model", ["bytes", "llama2", pytest.param("llama3", marks=pytest.mark.slow)])
def test_streamed_pieces_add_up_to_the_text_and_split_no_character(model, request, tiny_model, tmp_path):
    folder = tiny_model()
    if model != "bytes":
        folder = tmp_path
        shutil.copy(request.getfixturevalue("shared_data") / "tokenizers" / model / "tokenizer.model", folder)
    tokenizer = ft_models.load_tokenizer(folder)
    opening, text = "Größe 🦙:", " naïve 👩‍🚀🦙 日本語 \ufffd  two\n\n spaces"
    ids, start = tokenizer.encode(opening + text), len(tokenizer.encode(opening))
    stream, seen = ft_models.TextStream(tokenizer, ids[:start]), set()
    for token in [*ids[start:], tokenizer.vocab_size + 3]:
        stream.add(token)
        seen.add(stream.text)

    assert stream.text == text
    assert len(seen) > 10 and all(map(text.startswith, seen))


def test_a_stop_is_found_in_a_token_that_also_begins_a_character():
    class Pieces:
        vocab_size = 2

        def decode(self, ids):
            return b"".join([b"a", b"\n\xe2"][each] for each in ids).decode(errors="replace")

    stream = ft_models.TextStream(Pieces(), stops=["\n"])
    assert [stream.add(0), stream.add(1)] == [False, True]
    stream.close()
    assert stream.text == "a"
