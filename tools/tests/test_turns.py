import time

import psutil
import pytest

from tools.benchmark.harness.matmul_rate import average_rate, sampling
from tools.benchmark.harness.runs import Run, ft_command
from tools.benchmark.harness.turns import run_in_turns, timed_by_turns


def test_time_spent_suspended_or_starting_is_not_counted():
    run = Run({"tokens": 60, "train_seconds": 99}, [{"seconds": 1}, {"seconds": 49}, {"seconds": 49}])
    timed = timed_by_turns(run, [30, 2, 3])

    assert (timed.seconds, timed.tokens_per_s) == (6, 10)


def test_candidates_that_take_turns_train_as_they_do_alone(base_settings, train):
    commands = {name: ft_command(name, *base_settings) for name in ("lora-single", "full-single")}
    pauses = []
    runs = run_in_turns(commands, 3, between_turns=lambda: pauses.append(None))

    assert len(pauses) == 1 + 2 * 3
    for name, run in runs.items():
        assert [step["tokens"] for step in run.steps] == train(recipe=name).column("tokens")


def test_a_failed_candidate_stops_the_benchmark_in_its_own_turn():
    def never_reached(_):
        pytest.fail("the next candidate was started")

    with pytest.raises(SystemExit, match="Exit status 1"):
        run_in_turns({"broken": lambda _: ["no_such_module"], "next": never_reached}, 3)


@pytest.mark.slow
def test_the_matmul_sampler_is_suspended_between_samples_and_gone_after():
    samples, others = [], set(psutil.Process().children())
    with sampling(samples) as sample:
        (sampler,) = set(psutil.Process().children()) - others
        for _ in range(2):
            sample()
            time.sleep(0.2)
            assert sampler.status() == psutil.STATUS_STOPPED

    assert average_rate(samples, "torch") > 0
    assert not sampler.is_running()
