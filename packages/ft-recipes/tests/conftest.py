import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def run_sharded():
    """Trains each `(recipe, overrides)` in turn, in one launch of torchrun. `folder` gets the list."""

    def launch(runs, folder, processes=2, timeout=600):
        (folder / "runs.json").write_text(json.dumps(runs))
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        script = Path(__file__).parent / "sharded" / "sharded_runs.py"
        command = [*torchrun, f"--nproc-per-node={processes}", script, folder / "runs.json"]
        subprocess.run(command, check=True, timeout=timeout)

    return launch
