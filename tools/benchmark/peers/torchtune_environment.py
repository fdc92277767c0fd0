"""Makes torchtune's environment on first use, in $FT_TORCHTUNE_ENV or else .venv-torchtune.

It cannot share ft's: torchtune fails to import with a newer torchao, and to train with tokenizers 1.0.
"""

import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from tools.benchmark.harness.runs import ROOT

REQUIREMENTS = ("torchtune==0.6.1", "torchao==0.10.0", "tokenizers<1")


def torchtune_python() -> str | None:
    """The environment's interpreter, with the torch that ft has. None, with a message, if it cannot be made."""
    folder = Path(os.environ.get("FT_TORCHTUNE_ENV") or ROOT / ".venv-torchtune").resolve()
    python, receipt, uv = str(folder / "bin/python"), folder / "benchmark-requirements.txt", ROOT / "tools/uv"
    wanted = [*REQUIREMENTS, f"torch=={version('torch').partition('+')[0]}"]
    if receipt.exists() and receipt.read_text().split() == wanted:
        return python
    try:
        if not receipt.exists() and any(folder.glob("*")):
            raise FileExistsError("the folder holds something else; set FT_TORCHTUNE_ENV to a new one")
        print(f"Installing {', '.join(wanted)} in {folder}.", file=sys.stderr)
        # While it is empty, the receipt only marks the folder as ours to finish.
        folder.mkdir(parents=True, exist_ok=True)
        receipt.write_text("")
        _run(uv, "venv", "--quiet", "--allow-existing", "--no-project", "--python", sys.executable, folder)
        _run(uv, "pip", "install", "--quiet", "--no-compile-bytecode", "--python", python, *wanted)
        _run(python, "-c", "import torchtune")
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"Skipping torchtune, as its environment cannot be made in {folder}: {error}", file=sys.stderr)
        return None
    receipt.write_text("\n".join(wanted) + "\n")
    return python


def _run(*command: str | Path) -> None:
    subprocess.run(command, cwd=ROOT, stdout=sys.stderr, check=True)
