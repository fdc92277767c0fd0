"""Tokens decoded to text while they are generated."""

import itertools
import shutil

import pytest

import ft_models
from ft_recipes.inference.decoding import decode_stream


@pytest.mark.parametrize("model", ["bytes", "llama2", pytest.param("llama3", marks=pytest.mark.slow)])
def test_streamed_pieces_add_up_to_the_text_and_split_no_character(model, request, tiny_model, tmp_path):
    folder = tiny_model()
    if model != "bytes":
        folder = tmp_path
        shutil.copy(request.getfixturevalue("shared_data") / "tokenizers" / model / "tokenizer.model", folder)
    tokenizer = ft_models.load_tokenizer(folder)
    opening, text = "Größe 🦙:", " naïve 👩‍🚀🦙 日本語 \ufffd  two\n\n spaces"
    ids, start = tokenizer.encode(opening + text), len(tokenizer.encode(opening))
    pieces = list(decode_stream(tokenizer, [*ids[start:], tokenizer.vocab_size + 3], ids[:start]))
    assert "".join(pieces) == text
    assert len(pieces) > 10


def test_a_piece_is_written_before_the_next_token_is_made(tiny_model):
    tokenizer = ft_models.load_tokenizer(tiny_model())
    endless = itertools.cycle(tokenizer.encode("é"))
    assert list(itertools.islice(decode_stream(tokenizer, endless), 3)) == ["é"] * 3
