"""The commands, with all that only Linux has taken away. Neither Windows nor macOS is at hand."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="takes away what Linux has")

# One process, as importing torch takes longer than any of the commands.
SESSION = """
import gc, json, signal, sys
from ft_cli.main import main
from ft_recipes.training.stepper import Stepper

update = Stepper.update

def interrupted(loop, batches, count, step):
    if step == 2:
        signal.raise_signal(signal.SIGINT)
    return update(loop, batches, count, step)

for arguments, is_stopped in json.loads(sys.argv[1]):
    Stepper.update = interrupted if is_stopped else update
    try:
        main(arguments)
    except SystemExit as end:
        assert bool(end.code) == is_stopped, arguments
    gc.collect()
"""


@pytest.fixture
def python_on(tmp_path):
    def run(system, program, *arguments):
        # The processes that ft starts find it too.
        (tmp_path / "sitecustomize.py").write_text(f"import other_systems; other_systems.pretend({system!r})")
        paths = os.pathsep.join([str(tmp_path), str(Path(__file__).parent), *sys.path])
        # What Windows gives a program whose output goes to a file or a pipe.
        encoding = "cp1252" if system == "win32" else "utf-8"
        return subprocess.run(
            [sys.executable, "-c", program, *arguments],
            env=os.environ | {"PYTHONPATH": paths, "PYTHONIOENCODING": encoding, "FT_CACHE_DIR": "cache"},
            cwd=tmp_path,
            capture_output=True,
            encoding="utf-8",
            check=False,
        )

    return run


@pytest.mark.parametrize(
    ("program", "error"),
    [
        ("open('/proc/self/status')", "FileNotFoundError"),
        ("import resource", "ModuleNotFoundError"),
        ("import os; os.sched_getaffinity(0)", "AttributeError"),
        ("from signal import SIGHUP", "ImportError"),
        ("open('a', 'w').write('\\u4e16')", "UnicodeEncodeError"),
        ("import os; file = open('a', 'wb'); os.replace('a', 'b')", "PermissionError"),
        (
            "import mmap, os, shutil; os.mkdir('d'); file = open('d/a', 'w+b'); file.truncate(9); "
            "held = mmap.mmap(file.fileno(), 0); file.close(); shutil.rmtree('d')",
            "PermissionError",
        ),
    ],
)
def test_the_stand_in_for_windows_refuses_what_windows_does(python_on, program, error):
    assert python_on("win32", f"__name__ = 'ft_trial'; {program}").stderr.splitlines()[-1].startswith(error)


@pytest.mark.slow
@pytest.mark.parametrize("system", ["win32", "darwin"])
def test_training_resuming_planning_generating_and_exporting(
    python_on, system, tiny_model, finished, tmp_path
):
    rows = [{"input": f"{index} 世界?", "output": "żółw 🐢" * (1 + 9 * index)} for index in range(6)]
    (tmp_path / "数据.jsonl").write_text(
        "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8"
    )
    common = [
        f"model={tiny_model()}",
        "dataset.path=数据.jsonl",
        "device=cpu",
        "batch_size=2",
        "val_fraction=0.2",
    ]
    run = ["run", "lora-single", *common, "epochs=2", "keep_last_n_checkpoints=1"]
    lean = ["stream_weights=true", "enable_activation_offloading=true", "memory_budget=1200MiB"]
    commands = [
        [*run, "output_dir=运行"],
        [*run, "output_dir=resumed"],
        [*run, "output_dir=resumed", "resume_from_checkpoint=true"],
        [*run, "output_dir=lean", *lean],
        ["run", "full-single", *common, "output_dir=full"],
        [*run, "output_dir=full", "overwrite=true", "lora.quantize_base=nf4", *lean[:2], "max_steps=1"],
        ["generate", "运行", "世界?", "--max-new-tokens", "8"],
        ["export", "运行", "--format", "hf", "--output", "merged"],
    ]

    done = python_on(system, SESSION, json.dumps([(each, each is commands[1]) for each in commands]))

    assert done.returncode == 0, done.stderr
    assert "Resuming from" in done.stderr and "the predicted peak is" in done.stderr
    plain = finished(tmp_path / "运行")
    finished(tmp_path / "resumed").assert_same_training(plain, exactly=True)
    finished(tmp_path / "lean").assert_same_training(plain, tolerance=1e-4)
    assert plain.summary["peak_memory_bytes"] > 0
    assert json.loads((tmp_path / "运行/samples.json").read_bytes())["samples"][0]["after"]
    assert (tmp_path / "merged/model.safetensors").exists()
    assert not list(tmp_path.rglob("*.partial"))
