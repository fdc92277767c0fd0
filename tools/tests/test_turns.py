from tools.benchmark.runs import Run, ft_command
from tools.benchmark.turns import run_in_turns, timed_by_turns


def test_time_spent_suspended_or_starting_is_not_counted():
    run = Run({"tokens": 60, "train_seconds": 99}, [{"seconds": 1}, {"seconds": 49}, {"seconds": 49}])
    timed = timed_by_turns(run, [30, 2, 3])

    assert (timed.seconds, timed.tokens_per_s) == (6, 10)


def test_candidates_that_take_turns_train_as_they_do_alone(base_settings, train):
    runs = run_in_turns(
        {name: ft_command(name, *base_settings) for name in ("lora-single", "full-single")}, 3
    )

    for name, run in runs.items():
        assert [step["tokens"] for step in run.steps] == train(recipe=name).column("tokens")
