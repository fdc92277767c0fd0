import subprocess
import sys

import pytest
from click.testing import CliRunner

from ft_cli.main import main

# An export that stops just before it publishes, until its input closes.
PAUSED = """
import sys
from ft_cli.main import main
from ft_recipes.results.export import staging

staging.publish = lambda moves: (print("staged", flush=True), sys.stdin.read())
main()
"""


@pytest.fixture
def export(tiny_model):
    def run(output):
        done = CliRunner().invoke(main, ["export", str(tiny_model()), "--format=hf", f"--output={output}"])
        assert done.exit_code == 0, done.stderr

    return run


def test_a_retry_removes_the_stage_of_a_killed_export_but_not_of_a_running_one(export, tiny_model, tmp_path):
    arguments = ["export", tiny_model(), "--format=hf", f"--output={tmp_path}"]
    with subprocess.Popen(
        [sys.executable, "-c", PAUSED, *arguments], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        assert process.stdout.readline() == "staged\n"
        (stage,) = tmp_path.iterdir()
        export(tmp_path / "other")
        assert list(stage.rglob("*.safetensors"))
        process.kill()
    (tmp_path / "other").rename(tmp_path.with_name(f"{tmp_path.name}-other"))
    export(tmp_path)
    assert (tmp_path / "config.json").exists()
    assert not list(tmp_path.glob(".*"))


def test_what_only_looks_like_a_stage_stays_and_blocks_nothing(export, tmp_path):
    notes = tmp_path / ".ft-export-0123abcd.partial" / "export" / "notes.txt"
    notes.parent.mkdir(parents=True)
    notes.write_text("mine")
    export(tmp_path)
    assert notes.read_text() == "mine"
