"""A toy model of each native family, for the tests of every package."""

import functools
import json
import shutil

import pytest

_SIZES = {
    "vocab_size": 264,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "bos_token_id": 256,
    "eos_token_id": 258,
    "pad_token_id": None,
    "use_cache": False,
}
_WINDOW = {"sliding_window": 12}
_GEMMA = {**_WINDOW, "head_dim": 24, "query_pre_attn_scalar": 10}
# Each has everything that its family can have. Caps are low and windows short, so that they bite.
_FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "mistral": _WINDOW,
    "qwen2": {**_WINDOW, "use_sliding_window": True, "max_window_layers": 1, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 24},
    "qwen3_moe": {
        "head_dim": 24,
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 40,
        "norm_topk_prob": True,
    },
    "gemma2": {**_GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": {
        **_GEMMA,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            "full_attention": {"rope_type": "linear", "rope_theta": 5000.0, "factor": 8.0},
        },
    },
    "phi3": {
        "sliding_window": 50,
        "original_max_position_embeddings": 40,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 10000.0,
            "partial_rotary_factor": 0.75,
            "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
            "long_factor": [1.5, 2.0, 4.0, 8.0, 16.0, 32.0],
        },
    },
}


@pytest.fixture(scope="session")
def families():
    return list(_FAMILIES)


@pytest.fixture(params=_FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="session")
def family_model(tiny_model, tmp_path_factory):
    """Returns the folder of a family's toy, as transformers saves it. Keywords change its config."""

    def save(model_type, **changes):
        return cached(model_type, json.dumps(_SIZES | _FAMILIES[model_type] | changes))

    @functools.cache
    def cached(model_type, settings):
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM

        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **json.loads(settings)))
        # Norm weights and biases start at values that would hide their being left out.
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.data.add_(0.1 * torch.randn_like(parameter))
        folder = tmp_path_factory.mktemp(model_type)
        model.save_pretrained(folder)
        for file in tiny_model().glob("tokenizer*.json"):
            shutil.copy(file, folder)
        return folder

    return save


@pytest.fixture(scope="session")
def reference_model():
    """Loads a folder with transformers, on its plainest code."""

    def load(folder):
        from transformers import AutoModelForCausalLM

        return AutoModelForCausalLM.from_pretrained(
            folder, attn_implementation="eager", experts_implementation="eager"
        )

    return load
