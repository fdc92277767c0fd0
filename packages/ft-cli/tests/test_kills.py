"""Real processes, killed at random moments."""

import random
import signal
import time

import pytest


@pytest.mark.parametrize(
    ("recipe", "extra", "kills"),
    [
        ("lora-single", ["lora.dropout=0.2"], 2),
        pytest.param("lora-single", ["lora.dropout=0.2"], 15, marks=pytest.mark.slow),
        pytest.param("full-single", ["dtype=bf16", "optimizer_in_bwd=true"], 15, marks=pytest.mark.slow),
    ],
)
def test_a_run_killed_again_and_again_ends_bit_identical(
    start, wait_for, steps_in, base_settings, train, finished, tmp_path, recipe, extra, kills
):
    settings = [
        *base_settings,
        *extra,
        f"epochs={4 * kills}",
        "save_every_n_steps=2",
        "val_fraction=0.15",
        "batch_size=2",
        "report_samples=0",
    ]
    command = ["run", recipe, *settings, "resume_from_checkpoint=true"]
    folder, generator, inside_saves = tmp_path / "killed", random.Random(kills), 0
    for kill in range(kills):
        process = start(*command, f"output_dir={folder}")
        goal = steps_in(folder) + generator.randint(1, 4)
        wait_for(lambda goal=goal: steps_in(folder) >= goal, process)
        if kill % 2:
            wait_for(lambda: any(folder.glob("checkpoints/*.partial")), process)
        else:
            time.sleep(generator.uniform(0, 0.03))
        process.kill()
        assert process.wait() == -signal.SIGKILL
        inside_saves += any(folder.glob("checkpoints/*.partial"))

    last = start(*command, f"output_dir={folder}")
    assert "Resuming from" in last.communicate()[1]
    finished(folder).assert_same_training(train(*settings, recipe=recipe), exactly=True)
    assert not list(folder.rglob("*.partial"))
    assert inside_saves >= kills // 5


def test_ctrl_c_saves_and_says_how_to_go_on(start, wait_for, steps_in, base_settings, tmp_path):
    process = start("run", "lora-single", *base_settings, "epochs=9999", f"output_dir={tmp_path}")
    wait_for(lambda: steps_in(tmp_path), process)
    process.send_signal(signal.SIGINT)
    errors = process.communicate()[1]

    assert process.returncode == 1
    assert f"step-{steps_in(tmp_path)}, add output_dir={tmp_path} resume_from_checkpoint=true" in errors
    assert "Traceback" not in errors


def test_a_write_that_the_system_refuses_is_explained(start, base_settings, tmp_path):
    resource = pytest.importorskip("resource")

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    process = start(
        "run", "lora-single", *base_settings, f"output_dir={tmp_path}", preexec_fn=limit_file_size
    )
    errors = process.communicate()[1]

    assert process.returncode == 1
    assert "is full" in errors
    assert "Traceback" not in errors
    assert not list((tmp_path / "checkpoints").iterdir())
