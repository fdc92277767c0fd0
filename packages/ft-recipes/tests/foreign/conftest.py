"""Toy models that only transformers builds, and pictures for those that see."""

import json
import shutil

import pytest
import torch
import transformers
from PIL import Image, ImageDraw
from tokenizers import Tokenizer

from ft_models.foreign.images import processor_class

SIZES = {
    "vocab_size": 288,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "bos_token_id": 256,
    "eos_token_id": 258,
    "pad_token_id": None,
    "initializer_range": 0.2,
}
LLAMA_LIKE = {**SIZES, "intermediate_size": 64, "num_key_value_heads": 2, "max_position_embeddings": 256}
TEXT_MODELS = {
    "gpt2": {**SIZES, "n_positions": 128, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "gpt_neox": {**SIZES, "intermediate_size": 64},
    "phi": LLAMA_LIKE,
    "granite": {**LLAMA_LIKE, "logits_scaling": 4.0},
    "vaultgemma": {**LLAMA_LIKE, "head_dim": 8, "sliding_window": 5, "final_logit_softcapping": 3.0},
    "mixtral": {**LLAMA_LIKE, "num_local_experts": 3},
    "glm4_moe": {
        **LLAMA_LIKE,
        "head_dim": 8,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
    },
    "bloom": SIZES,
    "mamba": {**SIZES, "state_size": 4},
    "lfm2": {**LLAMA_LIKE, "layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "bert": {**SIZES, "intermediate_size": 64},
}
IMAGE_TOKEN = 259
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}PLACEHOLDER{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "initializer_range": 0.2}
TILED = {
    "text_config": {**LLAMA_LIKE, "model_type": "llama"},
    "vision_config": {**TOWER, "num_attention_heads": 2, "image_size": 16, "patch_size": 4},
    "scale_factor": 2,
    "image_token_id": IMAGE_TOKEN,
    "pad_token_id": None,
}
VISION_MODELS = {
    "idefics3": TILED,
    "smolvlm": TILED,
    "mllama": {
        "text_config": {**LLAMA_LIKE, "num_hidden_layers": 3, "cross_attention_layers": [1]},
        "vision_config": {
            **TOWER,
            "attention_heads": 2,
            "num_global_layers": 1,
            "image_size": 16,
            "patch_size": 8,
            "intermediate_layers_indices": [0],
            "vision_output_dim": 64,
        },
        "image_token_index": IMAGE_TOKEN,
    },
}
# Multimodal models that get no images. transformers' causal class for each is the decoder alone.
TEXT_ONLY = {
    "qwen3_5": {
        "text_config": {
            **LLAMA_LIKE,
            "head_dim": 32,
            "layer_types": ["linear_attention", "full_attention"],
            **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
            **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
        },
        "vision_config": {
            **dict.fromkeys(["hidden_size", "intermediate_size", "out_hidden_size"], 32),
            "depth": 2,
            "num_heads": 2,
            "num_position_embeddings": 16,
        },
    },
    "llama4": {
        "text_config": {
            **LLAMA_LIKE,
            "head_dim": 8,
            "intermediate_size_mlp": 64,
            "attention_chunk_size": 26,
            "floor_scale": 26,
            "num_local_experts": 2,
        },
        "vision_config": {
            **TOWER,
            **dict.fromkeys(["vision_output_dim", "projector_input_dim", "projector_output_dim"], 32),
            "num_attention_heads": 2,
            "image_size": 16,
            "patch_size": 4,
        },
    },
}
TILES = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
PROCESSOR_OPTIONS = {"idefics3": TILES, "smolvlm": TILES, "mllama": {"size": {"height": 16, "width": 16}}}


@pytest.fixture(scope="session")
def toy(tiny_model, tmp_path_factory):
    """Returns the folder of a small, seeded model of this type, as `save_pretrained` writes it."""
    folders = {}

    def save(kind, dtype=torch.float32):
        if (kind, dtype) in folders:
            return folders[kind, dtype]
        folder = folders[kind, dtype] = tmp_path_factory.mktemp(kind)
        settings = json.loads(json.dumps((TEXT_MODELS | VISION_MODELS | TEXT_ONLY)[kind]))
        torch.manual_seed(0)
        model = _factory(kind).from_config(transformers.AutoConfig.for_model(kind, **settings))
        # Norms start at one, and biases and gates at zero, which would hide their being left out.
        for tensor in model.state_dict().values():
            if tensor.ndim == 1 and tensor.is_floating_point():
                tensor.add_(0.5 if len(tensor) == 1 else 0.1 * torch.randn_like(tensor))
        model.to(dtype).save_pretrained(folder)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(tiny_model() / name, folder)
        if kind in VISION_MODELS:
            _teach_images(kind, folder)
        return folder

    return save


def _factory(kind):
    return (
        transformers.AutoModelForImageTextToText
        if kind in VISION_MODELS | TEXT_ONLY
        else transformers.AutoModelForCausalLM
    )


def _teach_images(kind, folder):
    placeholder = "<|image|>" if kind == "mllama" else "<image>"
    grid = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([placeholder, "<fake_token_around_image>", "<global-img>", *grid])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["chat_template"] = TEMPLATE.replace("PLACEHOLDER", placeholder)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    processor_class(kind)(**PROCESSOR_OPTIONS[kind]).save_pretrained(folder)


@pytest.fixture(scope="session")
def in_transformers():
    """Loads a folder there in fp32, and checks that it used every tensor and missed none."""

    def load(folder):
        kind = json.loads((folder / "config.json").read_text())["model_type"]
        model, report = _factory(kind).from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
        assert not any(report.values()), report
        return model

    return load


@pytest.fixture(scope="session")
def processor_of():
    """transformers' processor for a vision model's folder, with the Pillow backend."""

    def build(folder, kind, tile_tokens=4):
        images = processor_class(kind).from_pretrained(folder)
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        if kind == "mllama":
            return transformers.MllamaProcessor(images, tokenizer)
        # SmolVLM's own also wants a processor for videos, which needs torchvision; the texts are the same.
        return transformers.Idefics3Processor(images, tokenizer, image_seq_len=tile_tokens)

    return build


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    """A square, a wide and a tall one."""
    folder, paths = tmp_path_factory.mktemp("pictures"), []
    for size, colour in (((30, 30), "red"), ((50, 14), "green"), ((11, 29), "blue")):
        image = Image.new("RGB", size, colour)
        ImageDraw.Draw(image).ellipse((2, 3, size[0] * 0.7, size[1] * 0.9), fill="yellow")
        paths.append(folder / f"{colour}.png")
        image.save(paths[-1])
    return paths


@pytest.fixture(scope="session")
def image_rows(pictures):
    """Five chats. In steps of three rows in file order, the second step has no image."""

    def chat(question, answer, *images):
        parts = [
            *({"type": "image", "path": path.name} for path in images),
            {"type": "text", "text": question},
        ]
        return {"messages": [{"role": "user", "content": parts}, {"role": "assistant", "content": answer}]}

    red, green, blue = pictures
    rows = [chat("Which?", "red", red), chat("Say a.", "a"), chat("And these?", "green, blue", green, blue)]
    rows += [chat("Say b twice.", "b b"), chat("Count.", "1 2 3 4")]
    path = red.parent / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
