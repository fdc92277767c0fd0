"""fp16 checkpoints and fp16 compute against fp32, and what `auto` chooses on cards that are not at hand."""

import contextlib
import json
import logging
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

import ft_memory
import ft_models
import ft_peft
import ft_recipes
from ft_recipes.build import mechanics
from ft_recipes.build import transforms as preparation
from ft_recipes.build.objective import Objective
from ft_recipes.build.workload import Workload
from ft_recipes.planning import auto
from ft_recipes.results.export import export_hf
from ft_recipes.results.loading import load_result
from ft_recipes.results.result import find_result
from ft_recipes.training import loading
from ft_recipes.training import stepper as loop

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
IN_FP16, IN_FP32 = "compute_dtype=fp16", "compute_dtype=fp32"
MANY_PASSES = ["micro_batch_tokens=1", "clip_grad_norm=0.1"]
# name: the recipe and its keys
METHODS = {
    "lora": ("lora-single", ["enable_activation_checkpointing=true"]),
    "qlora": ("lora-single", ["lora.quantize_base=nf4", "lora.dora=true"]),
    "streamed": ("lora-single", ["stream_weights=true", "added_tokens=[<new>]"]),
    "full": ("full-single", MANY_PASSES),
    "distill": ("distill-single", []),
    "dpo": ("dpo-single", []),
    "dpo-full": ("dpo-single", ["lora=null", "optimizer.lr=1e-3"]),
}


@pytest.fixture(scope="module")
def run(train, tiny_model, base_settings, tmp_path_factory):
    pairs = tmp_path_factory.mktemp("pairs") / "pairs.jsonl"
    rows = [{"prompt": f"q{n}", "chosen": "ab" * (n + 1), "rejected": "hgf" * (7 - n)} for n in range(7)]
    pairs.write_text("".join(json.dumps(row) + "\n" for row in rows))

    def method(name, *keys, model=None, **options):
        recipe, own = METHODS[name]
        data = f"dataset.path={pairs}" if "dpo" in name else base_settings[1]
        teacher = [f"teacher={tiny_model('float16', num_hidden_layers=1)}"] * (name == "distill")
        held_out = data.replace("dataset.", "dataset_val."), "val_split=row", "report_samples=0"
        model = f"model={model or tiny_model('float16')}"
        return train(model, data, *held_out, *teacher, *own, *keys, recipe=recipe, **options)

    return method


@pytest.fixture
def held(monkeypatch):
    """The models that runs load."""
    models, fill = [], ft_models.fill
    monkeypatch.setattr(
        ft_models, "fill", lambda model, *a, **k: models.append(model) or fill(model, *a, **k)
    )
    return models


@pytest.fixture
def passes(monkeypatch):
    """The dtype of each training pass's hidden states, without those of the trial before the first step."""
    seen, real, real_check = [], ft_memory.chunked_head.ChunkedLoss.sweep, loading.check_fp16

    def check(*args):
        before = len(seen)
        real_check(*args)
        del seen[before:]

    def sweep(self, hidden, weight, wants_hidden, *rest):
        seen.extend([hidden.dtype] * wants_hidden)
        return real(self, hidden, weight, wants_hidden, *rest)

    monkeypatch.setattr(ft_memory.chunked_head.ChunkedLoss, "sweep", sweep)
    monkeypatch.setattr(loading, "check_fp16", check)
    return seen


@pytest.fixture
def spoil(monkeypatch):
    """Passes the first block's output in fp16 through `change(output, step)`. The trial is step 0."""

    def install(change):
        real_check, real_start, steps = loading.check_fp16, Objective.start_step, []

        def hook(_, __, output):
            return change(output, steps[-1]) if output.dtype == FP16 else None

        def check(stepper, tokenizer):
            steps.append(0)
            ft_memory.find_blocks(stepper.model)[0].register_forward_hook(hook)
            real_check(stepper, tokenizer)

        monkeypatch.setattr(loading, "check_fp16", check)
        monkeypatch.setattr(
            Objective, "start_step", lambda own, step: steps.append(step) or real_start(own, step)
        )

    return install


@pytest.fixture(scope="module")
def overflowing(tiny_model, tmp_path_factory):
    """Its weights fit fp16, and its first MLP's output does not."""
    folder = shutil.copytree(tiny_model("float16"), tmp_path_factory.mktemp("overflowing") / "model")
    weights = load_file(folder / "model.safetensors")
    for name in ("up_proj", "down_proj"):
        weights[f"model.layers.0.mlp.{name}.weight"] *= 10_000
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("name", METHODS)
def test_an_fp16_checkpoint_loses_no_bits_in_fp32_compute(run, held, name):
    result = run(name, IN_FP32)
    floats = [p for model in held for p in model.parameters() if p.is_floating_point()]
    scales = {BF16} if name == "qlora" else set()

    assert {p.dtype for p in floats if p.requires_grad} == {FP32}
    assert {p.dtype for p in floats if not p.requires_grad} - scales == (set() if "full" in name else {FP16})
    if name != "streamed":  # The start of an added token's row is rounded to its table's dtype.
        result.assert_same_training(run(name, "dtype=fp32", IN_FP32), tolerance=2e-6)


def test_results_of_an_fp16_checkpoint_keep_its_bits(run, tiny_model, tmp_path):
    base = load_file(tiny_model("float16") / "model.safetensors")
    result = find_result(str(run("lora", IN_FP32, "lora.targets=[q_proj]").folder))
    export_hf(result, tmp_path / "export")
    exported = load_file(next((tmp_path / "export").glob("*.safetensors")))
    ids = torch.arange(20)
    exact = ft_models.load_model(tiny_model("float16"), dtype=FP32)
    ft_peft.load_adapter(exact, result.adapter)

    assert {name for name in base if not torch.equal(base[name], exported[name])} == {
        name for name in base if "q_proj" in name
    }
    for generates in (False, True):
        torch.testing.assert_close(load_result(result, CPU, for_generation=generates)(ids), exact(ids))


def test_weights_that_train_are_never_fp16(run, monkeypatch, held):
    with pytest.raises(ft_recipes.InputError, match="dtype=fp16 is for the frozen base"):
        run("full", "dtype=fp16")
    monkeypatch.setattr(
        preparation.vision, "set_trainable", lambda model, _: model.model.norm.requires_grad_()
    )
    run("lora", "dtype=fp16")

    assert (held[0].model.norm.weight.dtype, held[0].model.embed_tokens.weight.dtype) == (FP32, FP16)


@pytest.mark.parametrize("name", METHODS)
def test_fp16_compute_follows_fp32(run, passes, name):
    narrow = run(name, IN_FP16)

    assert set(passes) == {FP16}
    narrow.assert_same_training(run(name, IN_FP32), tolerance=5e-3)


@pytest.mark.parametrize("name", ["lora", "full"])
def test_fp16_compute_serves_bf16_weights(run, tiny_model, passes, name):
    narrow = run(name, IN_FP16, model=tiny_model("bfloat16"))

    assert set(passes) == {FP16}
    narrow.assert_same_training(run(name, IN_FP32, model=tiny_model("bfloat16")), tolerance=5e-3)


@pytest.mark.parametrize("name", ["lora", "full", "dpo"])
def test_a_step_whose_gradients_overflow_is_repeated_with_a_lower_scale(run, monkeypatch, passes, name):
    keys = IN_FP16, *["lora.dropout=0.3"] * (name == "lora")
    plain, count = run(name, *keys), len(passes)
    monkeypatch.setattr(loop, "_LOSS_SCALES", (2.0**30, *loop._LOSS_SCALES))

    run(name, *keys).assert_same_training(plain, exactly=True)
    assert passes == [FP16] * 3 * count


@pytest.mark.parametrize("name", ["lora", "dpo-full"])
def test_a_model_that_overflows_trains_in_fp32_and_says_so_once(run, overflowing, caplog, name):
    narrow, wide = (run(name, key, model=overflowing) for key in (IN_FP16, IN_FP32))

    narrow.assert_same_training(wide, exactly=True)
    assert (
        caplog.text.count("overflowed") == caplog.text.count("fp16 overflowed. The run computes in fp32") == 1
    )
    assert narrow.summary["compute_dtype"] == "fp32"


def test_validation_and_samples_do_not_overflow_even_if_the_trial_misses_it(run, overflowing, monkeypatch):
    monkeypatch.setattr(loading, "check_fp16", lambda *_: None)
    narrow, wide = (run("lora", key, "report_samples=1", model=overflowing) for key in (IN_FP16, IN_FP32))

    narrow.assert_same_training(wide, exactly=True)
    assert narrow.summary["val_loss_before"] == wide.summary["val_loss_before"]
    assert (narrow.folder / "samples.json").read_text() == (wide.folder / "samples.json").read_text()


def _weaken_gradient(output, _):
    return output / 2 + (output / 2).detach()


def _fail(*_):
    raise RuntimeError("no kernel for Half")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda output, _: -output, "changed the"),
        (_weaken_gradient, "changed the gradients by"),
        (_fail, "failed (no kernel for Half)"),
    ],
)
def test_fp16_that_is_finite_but_wrong_is_given_up(run, spoil, caplog, change, words):
    spoil(change)

    run("lora", IN_FP16).assert_same_training(run("lora", IN_FP32), exactly=True)
    assert f"In a short trial, fp16 {words}" in caplog.text


def test_a_later_overflow_costs_only_its_own_step_and_resumes_exactly(run, spoil, passes, caplog, tmp_path):
    spoil(lambda output, step: output * 60_000 if step == 2 else output)
    keys = IN_FP16, "save_every_n_steps=1", "keep_last_n_checkpoints=3", "resume_from_checkpoint=true"
    whole = run("lora", *keys)

    assert passes == [FP16, FP16, FP32, FP16]
    assert "Step 2 overflowed in fp16 and was repeated in fp32" in caplog.text
    whole.assert_same_training(run("lora", IN_FP32), tolerance=5e-3)
    shutil.copytree(whole.folder, tmp_path / "run", ignore=shutil.ignore_patterns("step-3", "summary.json"))
    del passes[:]
    run("lora", *keys, folder=tmp_path / "run").assert_same_training(whole, exactly=True)
    assert passes == [FP16]


@pytest.mark.slow
def test_fp16_follows_fp32_on_real_weights(smollm, finished, spoil, passes, caplog, tmp_path):
    rows = [
        {"input": f"Add {n} and {3 * n}.", "output": f"That makes {4 * n} in all."} for n in range(11, 27)
    ]
    (tmp_path / "rows.json").write_text(json.dumps(rows))

    def train(dtype):
        keys = [f"model={smollm}", f"dataset.path={tmp_path / 'rows.json'}", "batch_size=2", "device=cpu"]
        keys += [f"compute_dtype={dtype}", "val_fraction=0", f"output_dir={tmp_path / dtype}"]
        list(ft_recipes.Run("lora-single", ft_recipes.load_config("lora-single", None, keys)).train())
        return finished(tmp_path / dtype)

    spoil(lambda output, step: output * 60_000 if step == 4 else output)
    narrow = train("fp16")

    assert passes == [FP16] * 4 + [FP32] + [FP16] * 4
    assert "Step 4 overflowed" in caplog.text
    wide = train("fp32")
    assert wide.column("loss")[-1] < 0.9 * wide.column("loss")[0]
    assert narrow.column("loss") == pytest.approx(wide.column("loss"), rel=0.02)
    assert narrow.column("grad_norm") == pytest.approx(wide.column("grad_norm"), rel=0.05)


def test_a_teacher_that_overflows_is_repeated_in_fp32_too(run, overflowing):
    narrow, wide = (run("distill", key, f"teacher={overflowing}") for key in (IN_FP16, IN_FP32))

    narrow.assert_same_training(wide, exactly=True)


def test_an_overflow_in_generation_is_an_error(overflowing):
    result = find_result(str(overflowing))
    assert len(list(ft_models.generate(load_result(result, CPU), [1, 2], max_new_tokens=2))) == 2
    with pytest.raises(ft_recipes.RunError, match="overflows in fp16"):
        list(ft_models.generate(load_result(result, CPU, compute_dtype="fp16"), [1, 2], max_new_tokens=2))


def test_an_fp16_run_resumes_exactly(run, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_LOSS_SCALES", (2.0**30, *loop._LOSS_SCALES))
    keys = IN_FP16, "lora.dropout=0.3", "save_every_n_steps=1"

    def stop(record):
        if record.step == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run("lora", *keys, folder=tmp_path, on_step=stop)
    steps = []
    resumed = run("lora", *keys, "resume_from_checkpoint=true", folder=tmp_path, on_step=steps.append)

    assert [record.step for record in steps] == [3]
    resumed.assert_same_training(run("lora", *keys), exactly=True)


def test_a_model_from_transformers_keeps_its_bits_and_computes_in_fp16(run, tiny_model, tmp_path, passes):
    folder = shutil.copytree(tiny_model("float16"), tmp_path / "model")
    settings = json.loads((folder / "config.json").read_text()) | {"hidden_act": "gelu"}
    (folder / "config.json").write_text(json.dumps(settings))
    narrow = run("lora", IN_FP16, model=folder)

    assert isinstance(ft_models.read_config(folder), ft_models.ForeignConfig)
    assert set(passes) == {FP16}
    exact = run("lora", "dtype=fp32", model=folder)
    narrow.assert_same_training(exact, tolerance=5e-3)
    run("lora", IN_FP32, model=folder).assert_same_training(exact, tolerance=2e-6)


def test_fp16_is_refused_where_gradients_are_used_at_once(run):
    with pytest.raises(ft_recipes.InputError, match="optimizer_in_bwd moves weights before"):
        run("lora", IN_FP16, "optimizer_in_bwd=true")


@pytest.fixture
def card(monkeypatch):
    """Installs a card beneath torch's own `is_bf16_supported`."""

    def install(major):
        properties = SimpleNamespace(major=major, name="stand-in")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda *_: properties)

    return install


@pytest.fixture
def choose(base_settings, tiny_model):
    def chosen(checkpoint, *keys, recipe="lora-single"):
        config = ft_recipes.load_config(recipe, None, [*base_settings, *keys])
        architecture, workload = ft_models.read_config(tiny_model()), Workload(100, 3000, 1, 1, 30)
        return mechanics.choose_mechanics(config, architecture, checkpoint, CUDA, workload)

    return chosen


@pytest.mark.parametrize(
    ("major", "checkpoint", "recipe", "expected"),
    [
        (8, BF16, "lora-single", (BF16, BF16)),
        (8, FP16, "full-single", (BF16, BF16)),
        (7, BF16, "lora-single", (BF16, FP16)),
        (7, BF16, "full-single", (BF16, FP16)),
        (7, FP16, "lora-single", (FP16, FP16)),
        (7, FP16, "full-single", (FP32, FP32)),
        (7, FP32, "lora-single", (FP32, FP32)),
    ],
)
def test_dtypes_follow_the_card(card, choose, caplog, major, checkpoint, recipe, expected):
    card(major)
    with caplog.at_level(logging.INFO, "ft_recipes"):
        chosen = choose(checkpoint, recipe=recipe)

    assert (chosen.dtype, chosen.compute_dtype) == expected
    assert ("Chose compute_dtype=fp16" in caplog.text) == (expected[1] == FP16)
    assert choose(checkpoint, f"dtype={ft_recipes.build.dtypes.NAMES[chosen.dtype]}", recipe=recipe) == chosen


def test_a_card_without_bf16_refuses_to_compute_in_it_and_keeps_fp32_for_steps_in_backward(card, choose):
    card(7)
    assert choose(BF16, "optimizer_in_bwd=true").compute_dtype == FP32
    with pytest.raises(ft_recipes.InputError, match="has no bf16"):
        choose(BF16, "compute_dtype=bf16")


@pytest.mark.parametrize("major", [7, 8])
def test_nothing_is_compiled_that_inductor_would_skip(card, base_settings, tiny_model, monkeypatch, major):
    from torch._dynamo.device_interface import get_interface_for_device

    config, architecture = (
        ft_recipes.load_config("lora-single", None, base_settings),
        ft_models.read_config(tiny_model()),
    )
    blocks = ft_memory.find_blocks(ft_models.build_model(architecture, BF16))
    monkeypatch.setattr(ft_memory, "missing_compiler", lambda _: None)
    card(major)
    compiles = get_interface_for_device("cuda").is_bf16_supported(including_emulation=False)

    assert auto.may_compile(config, architecture, CUDA) == compiles == (major == 8)
    with contextlib.nullcontext() if compiles else pytest.raises(ft_recipes.InputError, match="compile=true"):
        preparation._check_compilable(blocks, CUDA)


@pytest.mark.parametrize("validates", [True, False])
def test_a_graph_that_the_compiler_skips_is_run_uncompiled(run, monkeypatch, caplog, validates):
    def skip(*_, **__):
        raise torch._dynamo.exc.SkipFrame("BF16 is not supported")

    keys = [IN_FP32] if validates else [IN_FP32, "dataset_val=null", "val_split=prompt"]
    plain, compile = run("lora", *keys), torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, **options: compile(function, backend=skip, **options)
    )
    monkeypatch.setattr(auto, "_compiles", lambda _: True)
    monkeypatch.setattr(auto.Costs, "_compile_repays", lambda *_: True)
    ft_memory.compiling.compiled.cache_clear()
    try:
        with torch.compiler.set_stance("default"):
            run("lora", *keys).assert_same_training(plain)
    finally:
        ft_memory.compiling.compiled.cache_clear()
        torch._dynamo.reset()

    assert "could not be compiled" in caplog.text


def test_float8_is_refused_where_torch_refuses_its_product(card, choose, monkeypatch):
    """An AMD card has a capability of 9 or more, whether or not it multiplies float8."""

    def refuse(*_, **__):
        raise RuntimeError(
            "only supported on CUDA devices with compute capability >= 9.0 or 8.9, or ROCm MI300+"
        )

    has_float8 = ft_peft.has_float8
    monkeypatch.setattr(ft_peft, "has_float8", lambda _: has_float8(CPU))
    monkeypatch.setattr(torch, "_scaled_mm", refuse)
    import torchao.float8  # noqa: F401  (it must not find the stand-in card)

    card(9)
    with pytest.raises(ft_recipes.InputError, match="a CUDA device that multiplies float8"):
        choose(BF16, "float8=true")
    monkeypatch.setattr(
        torch, "_scaled_mm", lambda a, b, out_dtype, **_: (a.float() @ b.float()).to(out_dtype)
    )
    assert choose(BF16, "float8=true").compute_dtype == BF16
