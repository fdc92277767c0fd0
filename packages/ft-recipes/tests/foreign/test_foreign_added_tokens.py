"""Added tokens on models that run through transformers."""

import json

import peft
import pytest
import torch

import ft_models
from ft_recipes import InputError

TOKENS = [f"<{number}>" for number in range(31)]


# Tied, untied, a head with a bias, scaled logits on the plain path, and a scaled embedding with soft-capping.
@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "phi", "granite", "vaultgemma"])
def test_peft_gives_the_trained_loss(kind, toy, train, in_transformers, tmp_path):
    (path := tmp_path / "rows.jsonl").write_text(json.dumps({"text": "a<30>b<0><30>"}) + "\n")
    data = [
        f"dataset.path={path}",
        f"dataset_val.path={path}",
        "val_split=row",
        "epochs=3",
        "report_samples=0",
    ]
    run = train(f"model={toy(kind)}", f"added_tokens={TOKENS}", *data)
    tokenizer = ft_models.load_tokenizer(run.folder / "adapter")
    ids = torch.tensor([tokenizer.encode("a<30>b<0><30><|im_end|>")])

    base = in_transformers(toy(kind))
    base.resize_token_embeddings(tokenizer.vocab_size, mean_resizing=False)
    loss = peft.PeftModel.from_pretrained(base, run.folder / "adapter")(ids, labels=ids).loss

    assert loss.item() == pytest.approx(run.summary["val_loss"], rel=1e-4)
    assert run.summary["val_loss"] < run.summary["val_loss_before"]


def test_a_head_shorter_than_its_embedding_is_refused(toy, train):
    with pytest.raises(InputError, match="added_tokens cannot be used"):
        train(f"model={toy('mllama')}", "added_tokens=[<a>]")
