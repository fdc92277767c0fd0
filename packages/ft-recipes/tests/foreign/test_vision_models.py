"""Vision models on a stream of documents, against transformers' processor and model on each alone."""

import functools

import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from safetensors.torch import load_file

import ft_memory
import ft_models

KINDS = ["idefics3", "smolvlm", "mllama"]


@pytest.fixture
def documents(pictures):
    red, green, blue = pictures
    return [
        ("Look at @ now", [red]),
        ("No picture here", []),
        ("Two: @@ and then a third, @ at last", [green, blue, red]),
        ("@?", [blue]),
    ]


def encode(processor, documents):
    texts = [f"<|endoftext|>{text.replace('@', processor.image_token)}" for text, _ in documents]
    return [
        processor(
            text=text, images=[[Image.open(path) for path in paths]] if paths else None, return_tensors="pt"
        )
        for text, (_, paths) in zip(texts, documents, strict=True)
    ]


def both_losses(ours, theirs, inputs, images):
    ids = torch.cat([document["input_ids"][0] for document in inputs])
    targets = torch.randint(256, ids.shape, generator=torch.Generator().manual_seed(0))
    lengths = [document["input_ids"].shape[1] for document in inputs]
    logits = torch.cat([theirs(**document, use_cache=False).logits[0] for document in inputs])
    loss = functools.partial(ft_memory.linear_cross_entropy, targets=targets)
    return ours(ids, lengths, loss, images=images), F.cross_entropy(logits, targets, reduction="sum")


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("kind", KINDS)
def test_a_mixed_batch_gives_transformers_loss_and_gradients(
    toy, in_transformers, processor_of, documents, kind
):
    ours, theirs = ft_models.load_model(toy(kind)).train(), in_transformers(toy(kind))
    inputs = encode(processor_of(toy(kind), kind), documents)

    losses = both_losses(ours, theirs, inputs, [paths for _, paths in documents])
    torch.testing.assert_close(*losses)
    sum(losses).backward()
    torch.testing.assert_close(gradients(ours), gradients(theirs), rtol=1e-3, atol=2e-4)
    assert all(gradient.any() for name, gradient in gradients(ours).items() if "patch_embedding" in name)


@pytest.mark.parametrize("kind", ["idefics3", "mllama"])
def test_bf16_towers_compute_in_fp32(toy, in_transformers, processor_of, documents, kind):
    folder = toy(kind, torch.bfloat16)
    ours, theirs = ft_models.load_model(folder), in_transformers(folder)
    ft_memory.compute_in(ours, torch.float32)

    losses = both_losses(
        ours, theirs, encode(processor_of(folder, kind), documents), [paths for _, paths in documents]
    )
    torch.testing.assert_close(*losses, rtol=1e-3, atol=0)
    sum(losses).backward()
    found, expected = (
        torch.cat([g.flatten() for g in gradients(model).values()]) for model in (ours, theirs)
    )
    assert (found - expected).norm() < 0.03 * expected.norm()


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
