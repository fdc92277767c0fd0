"""The Triton kernels against the operators' references: on a GPU, or else in Triton's interpreter.

Triton reads TRITON_INTERPRET when it is imported, so one test runs the others in a process that has it set.
"""

import os
import pkgutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import ft_kernels
import ft_memory
import ft_models
from ft_kernels import registry

pytest.importorskip("triton")
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
runs_kernels = pytest.mark.filterwarnings("ignore::RuntimeWarning") if INTERPRETED else pytest.mark.gpu
KERNELS = registry.KERNELS["cuda"]


def calls(dtype, device):
    """Each operator with odd sizes, every optional argument both ways, and views as the decoder passes them."""
    torch.manual_seed(0)

    def values(*shape):
        return torch.randn(shape).to(device, dtype)

    for width, weight_dtype, offset in ((96, dtype, 0.0), (2500, torch.float32, 1.0)):
        hidden, settings = values(35, width), (values(width).to(weight_dtype), 1e-5, offset)
        yield "ft_models::rms_norm", (hidden, *settings)
        yield "ft_models::add_rms_norm", (hidden, values(35, width), *settings)
        yield "ft_models::rms_norm_backward", (values(35, width), None, hidden, *settings, False)
        yield "ft_models::rms_norm_backward", (values(35, width), values(35, width), hidden, *settings, True)
    for width, angles, weight in ((128, 64, values(128)), (24, 9, values(24)), (64, 32, None)):
        heads, turns = values(19, 5, width)[:, 1:4], (values(19, 1, angles), values(19, 1, angles))
        saved = None if weight is None else heads
        yield "ft_models::rotate", (heads, *turns, weight, 1e-6, 0.0)
        yield (
            "ft_models::rotate_backward",
            (values(19, 3, width), saved, *turns, weight, 1e-6, 0.0, width == 24),
        )
    for activation, (gate, up) in (
        ("silu", values(2, 5, 1100)),
        ("gelu_pytorch_tanh", values(7, 80).chunk(2, 1)),
    ):
        yield "ft_models::gated", (gate, up, activation)
        yield "ft_models::gated_backward", (values(*gate.shape), gate, up, activation)
    for width, softcap in ((9001, None), (264, 3.0)):
        targets = torch.tensor([[0], [width - 1], [-100], [17]], device=device)
        yield "ft_memory::cross_entropy", (values(4, width) * 8, softcap, targets)


def operator(name):
    return pkgutil.resolve_name("torch:ops." + name.replace("::", "."))


def tensors(result):
    return [each for each in (result if isinstance(result, tuple) else [result]) if torch.is_tensor(each)]


@runs_kernels
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.float16, 1e-3), (torch.bfloat16, 1e-2)], ids=str
)
def test_each_kernel_gives_its_references_result(dtype, tolerance):
    seen = set()
    for name, ours in calls(dtype, DEVICE):
        theirs = [each.clone() if torch.is_tensor(each) else each for each in ours]
        results = pkgutil.resolve_name(KERNELS[name])(*ours), operator(name)(*theirs)
        pairs = zip(
            tensors(results[0]) + tensors(ours), tensors(results[1]) + tensors(tuple(theirs)), strict=True
        )
        for one, other in pairs:
            assert (one.shape, one.dtype) == (other.shape, other.dtype), name
            assert (one.double() - other.double()).norm() <= tolerance * other.double().norm(), name
        seen.add(name)
    assert seen == ft_kernels.POINTWISE


@runs_kernels
def test_an_overflow_or_a_target_outside_the_vocabulary_reaches_the_loss():
    logits = torch.zeros(4, 50, device=DEVICE)
    logits[0, 3], logits[1, 3] = torch.nan, torch.inf
    targets = torch.tensor([[0], [0], [50], [49]], device=DEVICE)
    losses = pkgutil.resolve_name(KERNELS["ft_memory::cross_entropy"])(logits, None, targets)
    assert losses.isfinite().flatten().tolist() == [False, False, False, True]


@runs_kernels
@pytest.mark.parametrize("family", ["gemma3_text", "phi3"])
def test_a_model_trains_alike_with_the_kernels(family_model, family, monkeypatch, caplog):
    monkeypatch.setitem(registry.KERNELS, DEVICE, KERNELS)
    model, ids = ft_models.load_model(family_model(family)).to(DEVICE), torch.arange(3, 24)
    launched, real = set(), pkgutil.resolve_name("triton.runtime.jit:KernelInterface.__getitem__")
    monkeypatch.setattr(
        "triton.runtime.jit.KernelInterface.__getitem__",
        lambda self, grid: launched.add(self) or real(self, grid),
    )

    def results():
        def loss_fn(hidden, weight, softcap=None):
            return ft_memory.linear_cross_entropy(hidden, weight, ids[1:], softcap=softcap)

        loss = model(ids[:-1].to(DEVICE), [13, 7], loss_fn)
        return loss, *torch.autograd.grad(loss, list(model.parameters()))

    plain = results()
    assert not launched
    with ft_kernels.enabled(DEVICE):
        torch.testing.assert_close(results(), plain, rtol=1e-3, atol=1e-4)
    assert len(launched) == 5
    assert "The kernel for" not in caplog.text


@pytest.mark.skipif(INTERPRETED, reason="this is that process")
def test_the_tests_above_pass_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "-o", "addopts=--import-mode=importlib", __file__]
    result = subprocess.run(
        command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-4000:]
    assert "6 passed" in result.stdout


@pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing")
@pytest.mark.parametrize(("capability", "dtype"), [(75, torch.float16), (90, torch.bfloat16)], ids=str)
def test_each_kernel_compiles_for_a_t4_and_an_h100(capability, dtype, monkeypatch):
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver
    from triton.runtime.jit import KernelInterface

    # Triton keeps its kernels by device, so each card gets a number of its own.
    card = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    binaries = []

    def compile_only(kernel, grid):
        return lambda *values, **named: binaries.append(
            kernel.warmup(*values, grid=grid, **named).asm["cubin"]
        )

    monkeypatch.setattr(driver, "_active", card)
    monkeypatch.setattr(KernelInterface, "__getitem__", compile_only)
    cases = list(calls(dtype, "cpu"))
    for name, arguments in cases:
        # A T4 computes in fp16 over bf16 weights.
        arguments = [a.bfloat16() if torch.is_tensor(a) and a.ndim == 1 else a for a in arguments]
        pkgutil.resolve_name(KERNELS[name])(*arguments)

    assert len(binaries) == len(cases)
    assert all(binary.startswith(b"\x7fELF") for binary in binaries)
