"""Tokenizer folders with real chat templates."""

import importlib.util
import json
from pathlib import Path

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

SPECIAL_TOKENS = [
    *("<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|im_sep|>", "<start_of_turn>", "<end_of_turn>"),
    *("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "[TOOL_CALLS]", "[TOOL_RESULTS]"),
]
# As in Phi-3, these swallow the white space after them.
STRIPPING_TOKENS = ["<|system|>", "<|user|>", "<|assistant|>", "<|end|>"]


@pytest.fixture(scope="session")
def real_template():
    folder = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    return lambda name: (folder / f"{name}.jinja").read_text(encoding="utf-8")


@pytest.fixture(scope="session")
def tokenizer_folder(smollm, tmp_path_factory):
    """Builds a folder with SmolLM2's vocabulary or a small SentencePiece-like one. Both add BOS."""
    backends = {"bytes": Tokenizer.from_file(str(smollm / "tokenizer.json")), "pieces": _pieces()}
    files = {}
    for kind, backend in backends.items():
        backend.add_special_tokens(SPECIAL_TOKENS)
        backend.add_special_tokens(
            [AddedToken(token, rstrip=True, special=True) for token in STRIPPING_TOKENS]
        )
        backend.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
        start = [("<s>", backend.token_to_id("<s>"))]
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=start)
        files[kind] = backend.to_str()

    def build(template, kind="pieces", **settings):
        folder = tmp_path_factory.mktemp("tokenizer")
        (folder / "tokenizer.json").write_text(files[kind], encoding="utf-8")
        settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template, **settings}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        return folder

    return build


def _pieces():
    """Its merges join spaces and line ends to what follows, across the edges of a turn."""
    letters = [*map(chr, range(33, 127)), "▁", "\n"]
    merges = [("\n", "\n"), ("▁", "▁"), *(("▁", letter) for letter in "Yyaeu["), ("e", "s"), ("]", "Y")]
    symbols = [*(f"<0x{byte:02X}>" for byte in range(256)), *letters, *map("".join, merges)]
    vocabulary = {symbol: index for index, symbol in enumerate(symbols)}
    backend = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return backend
