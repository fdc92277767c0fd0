"""int16 on real weights."""

import pytest

import ft_kernels
from tools.benchmark.workloads.precision import MODELS, errors

ROWS = [
    {
        "input": "Name a river in Spain, and say where it ends.",
        "output": "The Ebro ends in the Mediterranean Sea.",
    },
    {
        "input": "What is 17 times 3?",
        "output": "17 times 3 is 51, since 10 times 3 is 30 and 7 times 3 is 21.",
    },
]


@pytest.mark.slow
@pytest.mark.skipif(bool(ft_kernels.missing("cpu")), reason="needs the CPU's kernels")
@pytest.mark.parametrize("name", ["135M", "360M", "gpt2"])
def test_the_gradient_has_under_a_third_of_bf16s_error(name):
    found = errors(MODELS[name], ROWS)
    assert 0 < found["int16"][1] < found["bf16"][1] / 3
