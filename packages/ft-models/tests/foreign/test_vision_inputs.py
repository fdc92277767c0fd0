"""Vision models' image tokens, pixels and saved files, against transformers'."""

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

import ft_models

KINDS = ["idefics3", "smolvlm", "mllama"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [(30, 30), (50, 14), (11, 29), (1, 90), (33, 17)])
def test_an_image_becomes_the_processors_tokens(toy, processor_of, kind, size):
    processor, tokens = processor_of(toy(kind), kind), ft_models.read_config(toy(kind)).image_tokens
    expected = processor(text=f"<|endoftext|>{tokens.placeholder}", images=[[Image.new("RGB", size)]])
    assert (
        processor.tokenizer(f"<|endoftext|>{tokens.expand(*size)}")["input_ids"] == expected["input_ids"][0]
    )


@pytest.mark.parametrize("kind", ["idefics3", "mllama"])
def test_a_transparent_image_gives_the_pixels_of_one_on_white(toy, processor_of, tmp_path, kind):
    clear, white = Image.new("RGBA", (30, 30), (0, 0, 0, 0)), Image.new("RGB", (30, 30), "white")
    for image in (clear, white):
        image.paste("black", (5, 5, 20, 20))
    clear.save(tmp_path / "ink.png")

    ours = ft_models.read_config(toy(kind)).image_tokens.pixels(tmp_path / "ink.png")
    theirs = processor_of(toy(kind), kind).image_processor(images=[[white]], return_tensors="pt")
    assert torch.equal(ours["pixel_values"], theirs["pixel_values"])


@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_vision_model_has_the_published_layout(toy, tmp_path, kind):
    ft_models.save_model(ft_models.load_model(toy(kind)), tmp_path, source=toy(kind))

    saved, original = (load_file(folder / "model.safetensors") for folder in (tmp_path, toy(kind)))
    torch.testing.assert_close(saved, original, rtol=0, atol=0)
    assert ft_models.read_config(tmp_path).image_tokens == ft_models.read_config(toy(kind)).image_tokens


@pytest.mark.parametrize("kind", ["idefics3", "mllama"])
def test_an_image_without_its_tokens_is_an_error(toy, pictures, kind):
    with pytest.raises(ValueError, match=r"red\.png: \d+ image tokens are due, not 0"):
        ft_models.load_model(toy(kind))(torch.arange(5), images=[pictures[:1]])


def test_the_published_llama_vision_builds_with_transformers_names_and_shapes(shared_data):
    folder = shared_data / "model-configs" / "Llama-3.2-11B-Vision-Instruct"
    ours = ft_models.build_model(ft_models.read_config(folder))
    with torch.device("meta"):
        theirs = transformers.MllamaForConditionalGeneration(transformers.AutoConfig.from_pretrained(folder))

    shapes = ({name: p.shape for name, p in model.named_parameters()} for model in (ours, theirs))
    assert next(shapes) == next(shapes)
    assert len(ours.blocks()) == 32 + 8 + 40
