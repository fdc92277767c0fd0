"""The C library builds cleanly, is safe with memory, and may be absent."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ft_kernels
from ft_kernels.cpu import library

PACKAGE = Path(__file__).parents[1]
pytestmark = pytest.mark.skipif(not library.instruction_sets(), reason="needs a CPU with AVX2")


def build(folder, *flags):
    return runpy.run_path(str(PACKAGE / "build_kernels.py"))["build"](folder, flags)


def test_without_a_compiler_the_build_goes_on_and_the_cause_is_named(tmp_path, monkeypatch, fresh_library):
    monkeypatch.setenv("CC", str(tmp_path / "absent"))
    (tmp_path / "libavx2.so").write_text("from older sources")
    assert all("absent" in complaint for complaint in build(tmp_path).values())
    monkeypatch.setattr(library, "FOLDER", tmp_path)

    assert "without a C compiler" in ft_kernels.missing("cpu")
    with ft_kernels.enabled("cpu"):
        pass
    with pytest.raises(ValueError, match="without a C compiler"), ft_kernels.enabled("cpu", int16=True):
        pass


def test_a_library_from_older_sources_is_not_loaded(tmp_path, monkeypatch, fresh_library):
    (tmp_path / "changed.c").touch()
    monkeypatch.setattr(library, "_SOURCES", tmp_path)
    assert "older sources" in ft_kernels.missing("cpu")


@pytest.mark.parametrize(
    ("features", "chosen"),
    [
        ("avx2 fma3 f16c", "avx2"),
        ("avx2 fma3 f16c avx_vnni avx512_f", "avx2_vnni"),
        ("avx2 fma3 f16c avx512_f avx512_bw avx512_dq avx512_vl", "avx512"),
        ("avx sse2", None),
    ],
)
def test_the_library_follows_the_cpus_features(features, chosen, monkeypatch, fresh_library):
    monkeypatch.delenv("FT_INSTRUCTION_SET", raising=False)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(features.split(), True))
    if chosen:
        assert library.instruction_set() == chosen
    else:
        assert "need a CPU with AVX2" in ft_kernels.missing("cpu")


def test_the_kernels_start_no_threads_of_their_own():
    program = """
import os, torch, ft_kernels, ft_memory
torch.set_num_threads(3)
x = torch.randn(600, 600)
x @ x + x
before = len(os.listdir("/proc/self/task"))
with ft_kernels.enabled("cpu", int16=True):
    product = ft_memory.tiled_matmul.project(x, x)
assert 0 < (product - x @ x.T).norm() < 1e-3 * product.norm()
assert len(os.listdir("/proc/self/task")) == before >= 3
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.slow
def test_the_property_tests_pass_under_address_sanitizer(tmp_path):
    source = shutil.copytree(PACKAGE / "src", tmp_path / "src")
    flags = "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-g", "-O1"
    assert not any(build(source / "ft_kernels" / "cpu", *flags).values())
    runtime = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
    variables = {
        "LD_PRELOAD": f"{runtime} libstdc++.so.6",  # The sanitizer needs it loaded to pass on torch's exceptions.
        "ASAN_OPTIONS": "detect_leaks=0",
        "PYTHONPATH": os.pathsep.join([str(source), *sys.path]),
    }

    def run(*words):
        return subprocess.run(
            [sys.executable, *words], env=os.environ | variables, capture_output=True, text=True
        )

    done = run("-m", "pytest", "-q", "--capture=sys", str(PACKAGE / "tests" / "test_cpu.py"))
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[:5000]
    overrun = "import torch, ft_kernels.cpu.saved as s; s.expand(torch.ones(9, 64).short(), torch.ones(1, 1))"
    assert "AddressSanitizer" in run("-c", overrun).stderr
