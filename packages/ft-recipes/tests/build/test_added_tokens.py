"""Runs with `added_tokens`, from the first values of the new rows to the exported result."""

import json

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ft_models
import ft_peft
from ft_recipes.build.added_tokens import starting_weights

# The tiny model has 259 tokens in 264 rows.
FEW, MANY = (["<a>", "<b>"], [f"<{letter}>" for letter in "abcdefg"])
CHAT = [{"role": "user", "content": "<b> or?"}, {"role": "assistant", "content": "x<a>y<b>"}]
TABLES = {True: ["model.embed_tokens"], False: ["model.embed_tokens", "lm_head"]}


@pytest.fixture(scope="module")
def settings(tiny_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("rows") / "rows.jsonl"
    path.write_text(json.dumps({"messages": CHAT}) + "\n")

    def of(tied, tokens):
        data = [
            f"dataset.path={path}",
            f"dataset_val.path={path}",
            "val_split=row",
            "epochs=3",
            "report_samples=0",
        ]
        return [f"model={tiny_model(tie_word_embeddings=tied)}", f"added_tokens={tokens}", *data]

    return of


def loss_in_transformers(model, folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = torch.tensor([tokenizer.apply_chat_template(CHAT)["input_ids"]])
    labels = torch.full_like(ids, -100)
    labels[:, -6:-1] = ids[:, -6:-1]
    assert tokenizer.decode(labels[0, -6:-1]) == "x<a>y<b><|im_end|>"
    return ids[0], model(ids, labels=labels).loss.item()


def test_new_rows_start_as_the_mean_of_their_spelling(tiny_model):
    source = tiny_model(tie_word_embeddings=False)
    plain = ft_models.load_tokenizer(source)
    published = starting_weights(source, plain)
    weights = starting_weights(source, ft_models.load_tokenizer(source, added_tokens=["<|im_end|>", *MANY]))
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        new = [published[name][plain.encode(token)].mean(0) for token in MANY]
        torch.testing.assert_close(weights[name], torch.cat([published[name][:259], torch.stack(new)]))


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("tokens", [FEW, MANY])
def test_lora_trains_the_rows_and_every_reader_agrees(tied, tokens, train, settings, tiny_model):
    run, source = train(*settings(tied, tokens)), tiny_model(tie_word_embeddings=tied)
    adapter = run.folder / "adapter"
    start = starting_weights(source, ft_models.load_tokenizer(source, added_tokens=tokens))
    for path in TABLES[tied]:
        rows = run.weights[f"base_model.model.{path}.token_adapter.trainable_tokens_delta"]
        assert (rows[:2] - start[f"{path}.weight"][259:261]).abs().amax(1).min() > 1e-3

    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(adapter)
    ids, loss = loss_in_transformers(theirs, adapter)
    assert loss == pytest.approx(run.summary["val_loss"], rel=1e-5)
    expected = theirs(ids[None]).logits[0]

    ours = ft_models.load_model(source)
    streamed = dict(ft_peft.merged_weights(ft_models.Weights(source, ours), adapter))
    ft_peft.load_adapter(ours, adapter)
    torch.testing.assert_close(ours(ids), expected, atol=1e-4, rtol=1e-4)
    unmerged = list(ft_models.generate(ours, ids[:-6].tolist(), max_new_tokens=4, temperature=1, seed=0))
    ft_peft.merge_lora(ours)
    torch.testing.assert_close(ours(ids), expected, atol=1e-4, rtol=1e-4)
    assert (
        list(ft_models.generate(ours, ids[:-6].tolist(), max_new_tokens=4, temperature=1, seed=0)) == unmerged
    )
    torch.testing.assert_close(streamed, dict(ours.named_parameters()))
    assert ours.config.vocab_size == max(264, 259 + len(tokens))


@pytest.mark.parametrize(("tied", "tokens"), [(True, MANY), (False, MANY), (False, FEW)])
def test_a_full_run_starts_as_lora_does_and_exports_the_tables(tied, tokens, train, settings):
    run = train(*settings(tied, tokens), recipe="full-single")
    lora = train(*settings(tied, tokens), "max_steps=1")
    assert run.column("loss")[0] == pytest.approx(lora.column("loss")[0], rel=1e-5)

    model = AutoModelForCausalLM.from_pretrained(run.folder / "model")
    assert loss_in_transformers(model, run.folder / "model")[1] == pytest.approx(
        run.summary["val_loss"], rel=1e-5
    )
    assert (model.config.vocab_size, model.config.tie_word_embeddings) == (max(264, 259 + len(tokens)), tied)


@pytest.mark.parametrize(("tied", "tokens"), [(True, FEW), (False, MANY)])
def test_memory_techniques_change_nothing(tied, tokens, train, settings):
    techniques = ["stream_weights=true", "enable_activation_checkpointing=true", "optimizer_in_bwd=true"]
    train(*settings(tied, tokens), *techniques).assert_same_training(train(*settings(tied, tokens)))


def test_a_resumed_run_keeps_the_trained_rows(train, settings, tmp_path):
    def stop(record):
        if record.step == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(*settings(False, MANY), folder=tmp_path, on_step=stop)
    steps = []
    resumed = train(
        *settings(False, MANY), "resume_from_checkpoint=true", folder=tmp_path, on_step=steps.append
    )
    assert steps[0].step > 1
    resumed.assert_same_training(train(*settings(False, MANY)), exactly=True)
