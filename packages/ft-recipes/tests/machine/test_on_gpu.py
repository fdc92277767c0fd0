"""A run on a GPU gives the CPU's result, and the host never waits for it inside a step."""

import contextlib
import functools
import json
import shutil
import subprocess
import sys

import pytest
import torch

import ft_memory
import ft_models
import ft_peft
import ft_recipes
from ft_models.graphs.work import Work
from ft_recipes.training.stepper import Stepper

pytestmark = pytest.mark.gpu
CUDA = "device=cuda"
NF4, CHECKPOINT = "lora.quantize_base=nf4", "enable_activation_checkpointing=true"
LEAN = [CHECKPOINT, "enable_activation_offloading=true", "optimizer_in_bwd=true"]
BF16 = ["dtype=bf16", "report_samples=0"]


def case(name, recipe, maths=(), mechanics=(), needs=()):
    return pytest.param(f"{recipe}-single", maths, mechanics, id=name, marks=pytest.mark.gpu(*needs))


CASES = [
    case("lora", "lora"),
    case("lora-lean", "lora", [], [*LEAN, "stream_weights=true"]),
    case("lora-offloaded", "lora", [], ["enable_activation_offloading=true", "micro_batch_tokens=60"]),
    case("lora-selective", "lora", [], ["selective_checkpointing=true"]),
    case("lora-tiled", "lora", [], [CHECKPOINT, "mlp_tile_tokens=24"]),
    case("added-tokens", "lora", ["added_tokens=[ab,cd]"]),
    case("qdora", "lora", [NF4, "lora.dora=true"], ["stream_weights=true"], needs=["bitsandbytes"]),
    case("full", "full", ["clip_grad_norm=0.5"]),
    case("full-lean", "full", [], LEAN),
    case("qat", "qat", ["qat.scheme=int4_weight"], needs=["torchao"]),
    case("distill", "distill"),
    case("dpo", "dpo"),
    case("dpo-full", "dpo", ["lora=null", "optimizer.lr=1e-3", "dpo.loss=ipo"]),
]


@pytest.fixture(autouse=True)
def _offload_even_tiny_tensors(monkeypatch):
    monkeypatch.setattr(
        ft_memory, "offload_activations", functools.partial(ft_memory.offload_activations, min_bytes=1)
    )


@pytest.fixture(scope="module")
def run(train, tiny_model, tmp_path_factory):
    pairs = tmp_path_factory.mktemp("pairs") / "pairs.jsonl"
    rows = [{"prompt": f"q{n}", "chosen": "ab" * (n + 1), "rejected": "hgf" * (7 - n)} for n in range(7)]
    pairs.write_text("".join(json.dumps(row) + "\n" for row in rows))
    own = {
        "dpo-single": [f"dataset.path={pairs}"],
        "distill-single": [f"teacher={tiny_model(hidden_size=128, num_hidden_layers=1)}"],
    }
    return lambda recipe, *keys, **options: train(*own.get(recipe, []), *keys, recipe=recipe, **options)


@pytest.fixture
def without_waiting(monkeypatch):
    """From the second step on, torch raises an error wherever the host waits for the GPU."""
    real = Stepper.update

    def update(loop, batches, count, step):
        torch.cuda.set_sync_debug_mode("error" if step > 1 else "default")
        try:
            return real(loop, batches, count, step)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Stepper, "update", update)


def assert_close_in_bf16(run, expected, loss=0.02, norm=0.06):
    assert run.column("loss") == pytest.approx(expected.column("loss"), rel=loss, abs=0.02)
    assert run.column("grad_norm") == pytest.approx(expected.column("grad_norm"), rel=norm)


@pytest.mark.parametrize(("recipe", "maths", "mechanics"), CASES)
def test_fp32_equals_the_cpu(run, without_waiting, recipe, maths, mechanics):
    on_gpu = run(recipe, *maths, *mechanics, CUDA)
    on_gpu.assert_same_training(run(recipe, *maths), tolerance=5e-3 if "qat" in recipe else 5e-4)


@pytest.mark.parametrize(("recipe", "maths", "mechanics"), CASES[:-1])
def test_bf16_follows_the_cpu(run, without_waiting, recipe, maths, mechanics):
    on_cpu = run(recipe, *maths, *BF16, "compute_dtype=fp32")
    assert_close_in_bf16(run(recipe, *maths, *mechanics, *BF16, CUDA), on_cpu, norm=0.1)


@pytest.mark.parametrize("flash", [True, False])
@pytest.mark.parametrize(("recipe", "maths", "mechanics"), [CASES[0], CASES[6], CASES[7]])
def test_fp16_passes_its_trial_and_follows_the_cpu(run, monkeypatch, recipe, maths, mechanics, flash):
    """Without the flash kernel, any card runs the code that a T4 does."""
    if not flash:
        monkeypatch.setattr("ft_models.ops.attention.has_flash_kernel", lambda *_: False)
    narrow = run(recipe, *maths, *mechanics, *BF16, CUDA, "compute_dtype=fp16")

    assert narrow.summary["compute_dtype"] == "fp16"
    assert not [warning for warning in narrow.summary["warnings"] if "overflowed" in warning]
    assert_close_in_bf16(narrow, run(recipe, *maths, *BF16, "compute_dtype=fp32"))


def test_the_check_for_waiting_can_fail(run, without_waiting, monkeypatch):
    real = Stepper.measure
    monkeypatch.setattr(Stepper, "measure", lambda loop, batch: (sums := real(loop, batch)) + 0 * sums.item())
    with pytest.raises(RuntimeError, match="synchronizing"):
        run("lora-single", CUDA)


@pytest.mark.parametrize(
    ("recipe", "maths", "mechanics"),
    [
        case("lora", "lora"),
        case("qlora-lean", "lora", [NF4], [*LEAN, "stream_weights=true"], needs=["bitsandbytes"]),
        case("full", "full", [], ["selective_checkpointing=true"]),
    ],
)
def test_compiled_blocks_follow_the_cpu_in_few_graphs(run, recipe, maths, mechanics):
    from torch._dynamo.utils import counters

    torch._dynamo.reset()
    counters.clear()
    keys = *maths, *BF16, "batch_size=2", "epochs=2"
    compiled = run(recipe, *keys, *mechanics, CUDA, "compile=true")

    assert_close_in_bf16(compiled, run(recipe, *keys, "compute_dtype=fp32"), norm=0.1)
    assert 2 <= counters["stats"]["unique_graphs"] <= 5
    assert not counters["graph_break"]


@pytest.mark.parametrize(
    ("recipe", "maths", "mechanics"),
    [
        case("lora", "lora"),
        case("lora-passes", "lora", [], ["micro_batch_tokens=60"]),
        case("lora-compiled", "lora", [], ["compile=true"]),
        case("lora-checkpointed", "lora", [], [CHECKPOINT]),
        case("qlora-checkpointed", "lora", [NF4], [CHECKPOINT], needs=["bitsandbytes"]),
        case("added-tokens", "lora", ["added_tokens=[ab,cd]"]),
        case("qdora", "lora", [NF4, "lora.dora=true"], needs=["bitsandbytes"]),
        case("full-passes", "full", [], ["micro_batch_tokens=60"]),
        case("distill", "distill"),
        case("dpo", "dpo"),
    ],
)
def test_cuda_graphs_change_no_result(run, replays, recipe, maths, mechanics):
    keys = *maths, *BF16, CUDA, "epochs=2", "optimizer.lr=3e-3"
    plain = run(recipe, *keys, "cuda_graphs=false")
    assert not replays
    replayed = run(recipe, *keys, *mechanics, "cuda_graphs=true")

    assert len(replays) >= len(replayed.steps)
    assert len(set(replays)) > 2
    assert_close_in_bf16(replayed, plain, loss=0.01, norm=0.05)


@pytest.mark.parametrize("family", ["gemma3_text", "phi3", "qwen2"])
def test_cuda_graphs_keep_each_layers_window_and_angles(train, replays, family_model, family):
    keys = f"model={family_model(family, sliding_window=12)}", *BF16, CUDA
    assert_close_in_bf16(train(*keys, "cuda_graphs=true"), train(*keys), loss=0.005, norm=0.03)
    assert len(replays) == 3


def test_replayed_steps_do_not_wait_and_a_stale_backward_is_refused(tiny_model, replays):
    model, ids = ft_models.load_model(tiny_model("bfloat16")).cuda().train(), torch.arange(20).cuda()
    ft_models.replay_blocks(model)
    stale = model(ids, [12, 8]).sum()
    torch.cuda.set_sync_debug_mode("error")
    try:
        model(ids, [5, 15]).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")

    with pytest.raises(RuntimeError, match="needs its one backward"):
        stale.backward()


def test_graphs_that_compute_something_else_are_given_up(train, replays, monkeypatch, caplog):
    monkeypatch.setattr("ft_models.graphs.padding.fill", lambda padded, *_: padded.fill_(1))
    run = train(*BF16, CUDA, "cuda_graphs=true")
    assert_close_in_bf16(run, train(*BF16, CUDA), loss=0.005)
    assert not run.summary["settings"]["cuda_graphs"]
    assert not replays
    assert "gives another result" in caplog.text


def test_auto_takes_graphs_in_a_long_run_and_goes_on_if_recording_fails(train, replays, monkeypatch, caplog):
    keys = *BF16, CUDA, "epochs=10", "optimizer.lr=1e-3", "cuda_graphs=auto"
    replayed = train(*keys)
    assert len(replays) == 30

    def failing(passes, *inputs, real=Work.forward):
        output = real(passes, *inputs)
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("cannot be recorded")
        return output

    monkeypatch.setattr(Work, "forward", failing)
    plain = train(*keys)
    assert "Trying it again with cuda_graphs=false" in caplog.text
    assert_close_in_bf16(plain, replayed)


def test_the_gpu_still_works_after_cuda_has_spoilt_a_recording():
    """In its own process, as a failure here would spoil the other tests too."""
    program = """
import torch
from ft_models.graphs.capture import Recorder
recorder, values = Recorder(torch.device("cuda")), torch.ones(4, device="cuda")
try:
    with recorder.preparing():
        recorder.record(lambda: values.sum().item())
except RuntimeError:
    print(torch.randn(4, device="cuda").add(values).isfinite().all().item())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "True"


@pytest.mark.gpu("triton")
def test_the_kernels_pass_their_checks_and_change_no_result(train, family_model, family, caplog):
    keys = f"model={family_model(family)}", *BF16, CUDA
    fused, plain = train(*keys), train(*keys, "kernels=false")
    assert fused.summary["settings"]["kernels"] and "The kernel for" not in caplog.text
    assert_close_in_bf16(fused, plain, norm=0.15)


def test_the_engine_draws_and_scores_as_on_the_cpu(family_model, family):
    drawing = [{}, {"temperature": 1}, {"temperature": 2, "top_p": 0.9}]
    requests = [ft_models.Request(range(3, 9 * n + 5), 20, seed=n, **each) for n, each in enumerate(drawing)]
    model = ft_models.load_model(family_model(family))
    on_cpu = list(ft_models.Engine(model).run(requests))
    for ours, exact in zip(ft_models.Engine(model.cuda(), chunk_tokens=8).run(requests), on_cpu, strict=True):
        assert (ours.ids, ours.log_probs) == (exact.ids, pytest.approx(exact.log_probs, abs=1e-3))


def test_each_family_follows_the_cpu(train, base_settings, family_model, family):
    keys = (
        f"model={family_model(family)}",
        base_settings[1].replace("dataset.", "dataset_val."),
        "val_split=row",
    )
    on_gpu = train(*keys, CUDA)
    on_gpu.assert_same_training(train(*keys), tolerance=1e-3)
    assert_close_in_bf16(train(*keys, *BF16, CUDA), on_gpu, norm=0.15)


def test_a_card_without_the_flash_kernel_gives_the_same(train, without_waiting, monkeypatch):
    flash = train(*BF16, CUDA)
    monkeypatch.setattr("ft_models.ops.attention.has_flash_kernel", lambda *_: False)
    assert_close_in_bf16(train(*BF16, CUDA), flash)


@pytest.mark.gpu("torchao")
@pytest.mark.parametrize("recipe", ["lora-single", "full-single"])
def test_float8_follows_bf16(train, without_waiting, recipe):
    if not ft_peft.has_float8("cuda"):
        pytest.skip("needs float8 hardware")
    narrow, wide = (train(*BF16, CUDA, *keys, recipe=recipe) for keys in (["float8=true"], []))

    assert narrow.column("loss") != wide.column("loss")
    assert_close_in_bf16(narrow, wide, loss=0.05, norm=0.2)


@pytest.mark.parametrize(
    "name",
    [
        "adamw",
        pytest.param("cpu_offload_adamw", marks=pytest.mark.gpu("torchao")),
        pytest.param("adamw_8bit", marks=pytest.mark.gpu("bitsandbytes")),
        pytest.param("paged_adamw_8bit", marks=pytest.mark.gpu("bitsandbytes")),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(train, tmp_path, name):
    keys = CUDA, f"optimizer.name={name}", "epochs=2", "resume_from_checkpoint=true"
    whole = train(*keys, recipe="full-single")
    later = shutil.ignore_patterns("step-6", "model", "summary.json")
    shutil.copytree(whole.folder, tmp_path / "run", ignore=later)
    steps = []
    resumed = train(*keys, recipe="full-single", folder=tmp_path / "run", on_step=steps.append)

    assert [record.step for record in steps] == [4, 5, 6]
    resumed.assert_same_training(whole, tolerance=1e-3)


def test_a_step_that_really_runs_out_of_memory_is_tried_again(
    base_settings, tiny_model, write_rows, tmp_path
):
    wide = tiny_model(intermediate_size=8192, num_hidden_layers=8)
    rows = write_rows(tmp_path / "rows.jsonl", [1000] * 4)
    keys = [*base_settings, f"model={wide}", f"dataset.path={rows}", "batch_size=4", CUDA]

    def first_loss():
        run = ft_recipes.Run("lora-single", ft_recipes.load_config("lora-single", None, keys))
        with contextlib.closing(run.rehearse(tmp_path)) as steps:
            return next(steps).loss, run.mechanics

    roomy, plain = first_loss()
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 600 * 2**20
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        tight, leaner = first_loss()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)

    assert leaner != plain
    assert tight == pytest.approx(roomy, abs=1e-4)
