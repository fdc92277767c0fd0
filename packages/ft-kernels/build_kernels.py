"""Compiles the C kernels, once for each instruction set. The package's build runs it, and so can you."""

import argparse
import os
import platform
import shlex
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parent
FOLDER = ROOT / "src" / "ft_kernels" / "cpu"
_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")
INSTRUCTION_SETS = {
    "avx2": _AVX2,
    "avx2_vnni": (*_AVX2, "-mavxvnni"),
    "avx512": _AVX512,
    "avx512_vnni": (*_AVX512, "-mavx512vnni"),
}
_FLAGS = ("-std=gnu11", "-O2", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden", "-fno-math-errno")
WARNINGS_AS_ERRORS = ("-Wall", "-Wextra", "-Wshadow", "-Wconversion", "-Werror")


def build(folder: Path = FOLDER, flags: Sequence[str] = ()) -> dict[Path, str | None]:
    """Each library's file, with the compiler's complaint if it could not be built."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return {}
    sources = sorted(ROOT.glob("csrc/*.c"))

    def compile_for(name: str) -> tuple[Path, str | None]:
        file = folder / f"lib{name}.so"
        file.unlink(missing_ok=True)  # One from older sources must not be loaded.
        compiler = shlex.split(os.environ.get("CC", "cc"))
        command = [
            *compiler,
            *_FLAGS,
            *INSTRUCTION_SETS[name],
            *flags,
            *map(str, sources),
            f"-o{file}",
            "-lm",
        ]
        try:
            done = subprocess.run(command, capture_output=True, text=True)
        except OSError as error:
            return file, str(error)
        return file, done.stderr or "The compiler failed." if done.returncode else None

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        return dict(threads.map(compile_for, INSTRUCTION_SETS))


if __name__ == "__main__":
    argparse.ArgumentParser(description=f"{__doc__} Run so, it fails on any warning.").parse_args()
    sys.exit(next(filter(None, build(flags=WARNINGS_AS_ERRORS).values()), None))
