"""A step on fake GPU tensors: what the host launches, and that it never waits."""

import pytest

from ft_recipes.training.stepper import Stepper
from tools.benchmark.harness.shapes import qwen3
from tools.benchmark.workloads.launches import CHECKPOINT, GRAPHS, trace


def launches(blocks, *keys):
    return trace(qwen3(width=64, inner=128, blocks=blocks, heads=8, tied=True), keys, row_tokens=64)


def test_kernels_halve_the_launches_and_graphs_leave_the_host_none_for_a_block():
    plain, fused = launches(2, "kernels=false"), launches(2)
    shallow, deep = launches(1, GRAPHS), launches(2, GRAPHS, CHECKPOINT)

    assert fused.by_host.total() < 0.6 * plain.by_host.total()
    assert shallow.by_host == deep.by_host and deep.by_host["a graph"] == 1
    assert deep.in_graphs > 2 * shallow.in_graphs > 0


def test_a_step_that_reads_its_ids_fails_the_trace(monkeypatch):
    real = Stepper.measure
    monkeypatch.setattr(Stepper, "measure", lambda self, batch: int(batch.ids[0]) or real(self, batch))
    with pytest.raises(Exception, match="_local_scalar_dense"):
        launches(1)
