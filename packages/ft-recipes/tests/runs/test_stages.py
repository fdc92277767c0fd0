"""A run that starts from an earlier run's result, or from an adapter that PEFT wrote."""

import json
import math
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import ft_peft
import ft_recipes
from ft_recipes import InputError
from ft_recipes.inference.eval_config import EvalConfig
from ft_recipes.inference.evaluation import evaluate
from ft_recipes.results import find_result
from ft_recipes.results.export.formats import export_hf

CHAT = [{"role": "user", "content": "<b> or?"}, {"role": "assistant", "content": "x<a>y<b>"}]
# The tiny model has 259 tokens in 264 rows, so these make its tables grow.
TOKENS = f"added_tokens={[f'<{letter}>' for letter in 'abcdefg']}"
SHAPES = {
    "lora": ["lora.rank=3", "lora.alpha=7", "lora.targets=[q_proj,down_proj]"],
    "qlora": ["lora.quantize_base=nf4"],
    "dora": ["lora.dora=true"],
    "added tokens": [TOKENS.replace("]", ", ab]")],
    "bf16": ["dtype=bf16"],
}
PEFT_SHAPES = {
    "rslora": {"use_rslora": True, "target_modules": "all-linear"},
    "patterns": {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"q_proj": 3}, "layers_to_transform": [1]},
    "dora": {"use_dora": True},
    "rows": {"trainable_token_indices": [ord("a") - ord("!"), 5]},
    "whole": {"modules_to_save": ["post_attention_layernorm"]},
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stages")
    pairs = [{"prompt": f"{n}?", "chosen": f"yes <a>{n}", "rejected": "no" * n} for n in range(1, 8)]
    for name, rows in (("val", [{"messages": CHAT}]), ("pairs", pairs)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


@pytest.fixture(scope="module")
def sft(files):
    return [f"dataset_val.path={files / 'val.jsonl'}", "report_samples=0"]


@pytest.fixture(scope="module")
def dpo(files):
    return [f"{key}.path={files / 'pairs.jsonl'}" for key in ("dataset", "dataset_val")] + [
        "val_split=row",
        "report_samples=0",
    ]


@pytest.fixture(scope="module")
def first(train, sft):
    return train(*sft, TOKENS, *SHAPES["lora"])


def loss_in_peft(adapter, tokenizer_folder=None, base=None):
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder or adapter)
    ids = torch.tensor([tokenizer.apply_chat_template(CHAT)["input_ids"]])
    labels = ids.clone()
    labels[:, : len(tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True)["input_ids"])] = -100
    labels[:, -1] = -100
    load = peft.PeftModel.from_pretrained
    model = load(base, adapter) if base else peft.AutoPeftModelForCausalLM.from_pretrained(adapter)
    return model.eval()(ids, labels=labels).loss.item()


def written_by_peft(base, folder, **settings):
    torch.manual_seed(0)
    model = peft.get_peft_model(
        AutoModelForCausalLM.from_pretrained(base), peft.LoraConfig(r=4, task_type="CAUSAL_LM", **settings)
    )
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.add_(0.05 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("shape", SHAPES)
def test_a_second_stage_starts_where_the_first_ended(shape, train, sft, tiny_model):
    base = tiny_model(tie_word_embeddings=False)
    one = train(*sft, f"model={base}", *SHAPES[shape])
    two = train(*sft, f"model={one.folder}", "seed=1")

    assert two.summary["val_loss_before"] == one.summary["val_loss"] != one.summary["val_loss_before"]
    assert two.weights.keys() == one.weights.keys()
    assert not any(torch.equal(two.weights[name], one.weights[name]) for name in one.weights)
    for name in ("adapter_config.json", "ft_adapter.json", "tokenizer.json"):
        before, after = (json.loads((run.folder / "adapter" / name).read_bytes()) for run in (one, two))
        assert after == before
    rounded = None
    if shape == "qlora":
        ft_peft.quantize_nf4(rounded := AutoModelForCausalLM.from_pretrained(base))
        ft_peft.merge_lora(rounded)
    if shape != "bf16":
        assert loss_in_peft(two.folder / "adapter", base=rounded) == pytest.approx(
            two.summary["val_loss"], rel=1e-5
        )


@pytest.mark.parametrize("shape", PEFT_SHAPES)
def test_an_adapter_of_peft_trains_further(shape, train, sft, tiny_model, tmp_path):
    base = tiny_model(tie_word_embeddings=False)
    theirs = written_by_peft(base, tmp_path, **PEFT_SHAPES[shape])
    run = train(*sft, f"model={theirs}")

    assert run.summary["val_loss_before"] == pytest.approx(loss_in_peft(theirs, base), rel=1e-5)
    assert run.summary["val_loss"] == pytest.approx(loss_in_peft(run.folder / "adapter"), rel=1e-5)
    for name, before in load_file(theirs / "adapter_model.safetensors").items():
        assert not torch.equal(run.weights[name], before)


def test_a_later_stage_may_add_tokens(first, train, sft):
    two = train(*sft, f"model={first.folder}", "added_tokens=[<b>,abc]")
    assert AutoTokenizer.from_pretrained(two.folder / "adapter").encode("<b>abc") == [260, 266]
    assert loss_in_peft(two.folder / "adapter") == pytest.approx(two.summary["val_loss"], rel=1e-5)


def test_rows_that_the_base_never_learnt_carry_over(train, sft, tiny_model, tmp_path):
    base = shutil.copytree(tiny_model(), tmp_path / "base")
    weights = load_file(tiny_model() / "model.safetensors")
    weights["model.embed_tokens.weight"][257:] = 0
    save_file(weights, base / "model.safetensors")
    one = train(*sft, f"model={base}")
    assert any("token_adapter" in name for name in one.weights)
    assert train(*sft, f"model={one.folder}").summary["val_loss_before"] == one.summary["val_loss"]


def test_a_full_run_is_a_model(train, sft):
    one = train(*sft, recipe="full-single")
    for recipe in ("full-single", "lora-single"):
        two = train(*sft, f"model={one.folder}", recipe=recipe)
        assert two.summary["val_loss_before"] == pytest.approx(one.summary["val_loss"], rel=1e-6)
        assert find_result(two.folder).base == str(one.folder / "model")
    assert train(*sft, f"teacher={one.folder}", recipe="distill-single").column("kl")[0] > 0


def test_template_arguments_carry_over(train, sft, template_model):
    one = train(*sft, f"model={template_model('qwen3')}", "chat_template_kwargs={enable_thinking: true}")
    assert train(*sft, f"model={one.folder}").summary["val_loss_before"] == one.summary["val_loss"]


def test_dpo_takes_its_own_start_as_the_reference(first, train, dpo, tmp_path):
    run = train(*dpo, f"model={first.folder}", recipe="dpo-single")
    assert run.summary["val_loss_before"] == pytest.approx(math.log(2), abs=1e-6)
    assert run.column("loss")[0] == pytest.approx(math.log(2), abs=1e-6)
    assert run.summary["val_loss"] < math.log(2) - 0.01
    assert run.weights.keys() == first.weights.keys()


def test_qat_continues_an_adapter(first, train, sft):
    run = train(*sft, f"model={first.folder}", "lora={}", recipe="qat-single")
    assert evaluate(find_result(run.folder), EvalConfig())["loss"] == pytest.approx(
        run.summary["val_loss"], 1e-4
    )


@pytest.mark.parametrize("recipe", ["lora-single", "dpo-single"])
def test_a_stage_resumes_and_reruns_exactly(recipe, first, train, sft, dpo, tmp_path):
    def stop(record):
        if record.step == 2:
            raise KeyboardInterrupt

    def from_its_config(*overrides):
        config = ft_recipes.load_config(recipe, tmp_path / "two/config.yaml", overrides)
        return [record.step for record in ft_recipes.Run(recipe, config).train()]

    start = shutil.copytree(first.folder, tmp_path / "one")
    keys = [*(dpo if recipe == "dpo-single" else sft), f"model={start}", "save_every_n_steps=1"]
    with pytest.raises(KeyboardInterrupt):
        train(*keys, recipe=recipe, folder=tmp_path / "two", on_step=stop)
    with pytest.raises(InputError, match="has not finished"):
        train(f"model={tmp_path / 'two'}")
    assert from_its_config("resume_from_checkpoint=true") == [3]
    assert from_its_config(f"output_dir={tmp_path / 'again'}") == [1, 2, 3]
    resumed, again = (type(first)(tmp_path / name) for name in ("two", "again"))
    resumed.assert_same_training(again, exactly=True)

    other = {name: tensor + 1 for name, tensor in first.weights.items()}
    save_file(other, start / "adapter/adapter_model.safetensors")
    with pytest.raises(InputError, match="the adapter that the run starts from changed"):
        from_its_config("resume_from_checkpoint=true", "epochs=2")


def test_memory_techniques_change_nothing(first, train, sft):
    keys = [*sft, f"model={first.folder}"]
    train(*keys, "stream_weights=true", "enable_activation_checkpointing=true").assert_same_training(
        train(*keys)
    )


def test_the_result_needs_only_the_base(first, train, sft, tmp_path):
    start = shutil.copytree(first.folder, tmp_path / "one")
    two = train(*sft, f"model={start}")
    expected = pytest.approx(two.summary["val_loss"], rel=1e-5)
    assert evaluate(find_result(two.folder / "checkpoints/step-3"), EvalConfig())["loss"] == expected

    shutil.rmtree(start)
    assert evaluate(find_result(two.folder), EvalConfig())["loss"] == expected
    export_hf(find_result(two.folder), tmp_path / "merged")
    assert "Earlier stage" in (tmp_path / "merged/README.md").read_text()
    assert train(*sft, f"model={tmp_path / 'merged'}").summary["val_loss_before"] == expected
    with pytest.raises(InputError, match="needs the adapter that its run started from"):
        find_result(two.folder / "checkpoints/step-3")


def test_every_entry_point_takes_a_run(first, base_settings, sft, tmp_path):
    config = ft_recipes.load_config("lora-single", None, [*base_settings, *sft, f"model={first.folder}"])
    assert (config.lora.rank, config.lora.alpha) == (3, 7)
    ft_recipes.check_config(config)
    assert ft_recipes.preview_data(config)
    assert ft_recipes.plan("lora-single", config).peak_memory_bytes > 0

    start = shutil.copytree(first.folder / "adapter", tmp_path / "kept/adapter")
    trainer = ft_recipes.Trainer(start, device="cpu")
    assert -trainer.log_probs([{"messages": CHAT}])[0].mean() == pytest.approx(
        first.summary["val_loss"], 1e-5
    )
    for folder in (start, start.parent):
        with pytest.raises(InputError, match="training started from"):
            trainer.save(folder, overwrite=True)
    saved = load_file(trainer.save(tmp_path / "new") / "adapter_model.safetensors")
    torch.testing.assert_close(saved, first.weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    "key", ["rank=8", "alpha=16", "dora=true", "quantize_base=nf4", "targets=all", "targets=[q_proj]"]
)
def test_a_key_in_conflict_with_the_adapter_is_refused(key, first, train):
    with pytest.raises(InputError, match=f"lora.{key.partition('=')[0]} cannot take effect"):
        train(f"model={first.folder}", f"lora.{key}")


def test_the_first_stages_keys_may_be_repeated(first, train, sft):
    two = train(*sft, TOKENS, *SHAPES["lora"], "lora.dropout=0.1", f"model={first.folder}")
    assert two.summary["val_loss_before"] == first.summary["val_loss"]


def test_what_needs_a_merged_model_says_so(first, train, tiny_model, tmp_path):
    tables = written_by_peft(tiny_model(), tmp_path, modules_to_save=["lm_head"])
    for recipe, key in [
        ("full-single", f"model={first.folder}"),
        ("distill-single", f"teacher={first.folder}"),
        ("lora-single", f"model={first.folder / 'checkpoints/step-3'}"),
        ("lora-single", f"model={tables}"),
    ]:
        with pytest.raises(InputError, match="ft export"):
            train(key, recipe=recipe)


def test_a_stage_never_replaces_what_it_starts_from(train):
    full = train(recipe="full-single")
    lora = train(f"model={full.folder}")
    for folder in (lora.folder, lora.folder / "adapter", full.folder, full.folder / "model"):
        with pytest.raises(InputError, match="is an input of this run"):
            train(f"model={lora.folder}", "overwrite=true", folder=folder)


def test_a_changed_or_missing_base_is_refused(train, tiny_model, tmp_path):
    base = shutil.copytree(tiny_model(), tmp_path / "base")
    one = train(f"model={base}")
    shutil.copy(tiny_model(initializer_range=0.2) / "model.safetensors", base)
    with pytest.raises(InputError, match="are not those that"):
        train(f"model={one.folder}")
    shutil.rmtree(base)
    with pytest.raises(InputError, match="base model is missing"):
        train(f"model={one.folder}")


@pytest.mark.slow
def test_two_processes_equal_one(base_settings, train, sft, dpo, run_sharded, finished, tmp_path):
    start = f"model={train(*sft, TOKENS, 'lora.dora=true', 'lora.quantize_base=nf4').folder}"
    stages = {"lora": [*sft, start], "dpo": [*dpo, start]}
    runs = [
        (f"{name}-distributed", [*base_settings, *keys, f"output_dir={tmp_path / name}"])
        for name, keys in stages.items()
    ]
    run_sharded(runs, tmp_path)
    for name, keys in stages.items():
        finished(tmp_path / name).assert_same_training(train(*keys, "batch_size=6", recipe=f"{name}-single"))


def test_a_system_prompt_is_not_dropped_between_stages(train):
    first = train("dataset.system_prompt=Be brief.", "max_steps=1")
    with pytest.raises(ft_recipes.InputError, match="trained with the system prompt 'Be brief"):
        train(f"model={first.folder}")
    second = train(f"model={first.folder}", "dataset.system_prompt=none", "max_steps=1")
    assert second.column("tokens") < first.column("tokens")
