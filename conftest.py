"""Fixtures for the tests of every package."""

import json
import os
from pathlib import Path

import pytest

SHARED_DATA = Path(__file__).parent.parent / "shared" / "data"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TINY_LLAMA = {
    "vocab_size": 264,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "initializer_range": 0.1,
    "tie_word_embeddings": True,
    "bos_token_id": 256,
    "eos_token_id": 258,
}

# Workers already fill the cores, and torch's threads spin when they have to share one.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the public test data is not beside the checkout")
    return SHARED_DATA


@pytest.fixture(scope="session")
def smollm():
    """The folder of the real SmolLM2-135M-Instruct."""
    from huggingface_hub import snapshot_download

    return Path(
        snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"])
    )


@pytest.fixture(scope="session")
def hf_llama():
    """Builds a small, seeded transformers Llama; keywords change its config."""

    def build(**changes):
        import torch
        from transformers import LlamaConfig, LlamaForCausalLM

        torch.manual_seed(0)
        model = LlamaForCausalLM(LlamaConfig(**{**TINY_LLAMA, "use_cache": False, **changes}))
        # Norm weights start at one and biases at zero, which would hide their being left out.
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.data.add_(0.1 * torch.randn_like(parameter))
        return model

    return build


@pytest.fixture(scope="session")
def tiny_model(hf_llama, tmp_path_factory):
    """Returns the folder of a small Llama with a byte tokenizer and ChatML. Copy it before changing it."""
    folders = {}

    def save(dtype="float32", **changes):
        import torch

        key = repr((dtype, sorted(changes.items())))
        if key not in folders:
            folders[key] = tmp_path_factory.mktemp("model")
            hf_llama(**changes).to(getattr(torch, dtype)).save_pretrained(folders[key])
            _save_byte_tokenizer(folders[key])
        return folders[key]

    return save


def _save_byte_tokenizer(folder):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|endoftext|>",
        "eos_token": "<|im_end|>",
        "pad_token": "<|im_end|>",
        "chat_template": CHATML,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
