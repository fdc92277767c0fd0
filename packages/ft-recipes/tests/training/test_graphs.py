"""A run with CUDA graphs learns what a plain one does. A stand-in records them on the CPU."""

import json

import pytest

NF4, CHECKPOINT = "lora.quantize_base=nf4", "enable_activation_checkpointing=true"


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch, cpu_recorder):
    monkeypatch.setattr("ft_recipes.build.mechanics.graphs_obstacle", lambda *_: None)


@pytest.mark.parametrize(
    ("recipe", "maths", "mechanics"),
    [
        ("lora", [], ["micro_batch_tokens=60"]),
        ("lora", ["added_tokens=[ab,cd]"], ["selective_checkpointing=true"]),
        ("lora", [NF4, "lora.dora=true", "compute_dtype=fp32"], [CHECKPOINT]),
        ("full", ["clip_grad_norm=0.5"], ["micro_batch_tokens=60", "checkpointed_blocks=1"]),
    ],
    ids=str,
)
def test_each_pass_is_one_graph_and_changes_no_result(train, replays, recipe, maths, mechanics):
    keys, recipe = [*maths, "report_samples=0"], f"{recipe}-single"
    replayed = train(*keys, *mechanics, "cuda_graphs=true", recipe=recipe)

    replayed.assert_same_training(train(*keys, recipe=recipe), tolerance=1e-4)
    assert {kind for kind, _ in replays} == {"WholePass"} and len(replays) >= len(replayed.steps)


def test_another_loss_replays_the_blocks(train, replays, tmp_path):
    rows = [{"prompt": f"q{n}", "chosen": "ab" * (n + 1), "rejected": "hgf" * (7 - n)} for n in range(7)]
    (pairs := tmp_path / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    keys = f"dataset.path={pairs}", "report_samples=0"
    replayed = train(*keys, CHECKPOINT, "cuda_graphs=true", recipe="dpo-single")

    replayed.assert_same_training(train(*keys, recipe="dpo-single"), tolerance=1e-4)
    assert {kind for kind, _ in replays} == {"Blocks"}


def test_factors_that_are_converted_together_follow_their_updates(train, replays):
    keys = "dtype=bf16", "compute_dtype=bf16", "epochs=2", "report_samples=0"
    replayed, plain = train(*keys, CHECKPOINT, "cuda_graphs=true"), train(*keys)

    assert replays and plain.column("loss")[-1] < 0.95 * plain.column("loss")[0]
    assert replayed.column("loss") == pytest.approx(plain.column("loss"), rel=0.005)
    assert replayed.column("grad_norm") == pytest.approx(plain.column("grad_norm"), rel=0.05)
