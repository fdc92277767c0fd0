import json

import pytest

from ft_recipes import InputError


def events(folder):
    (file,) = (folder / "traces").iterdir()
    return file.name, {event.get("name") for event in json.loads(file.read_text())["traceEvents"]}


def test_a_trace_holds_the_chosen_steps_and_changes_nothing(train):
    run = train("profiler.start_step=2", "profiler.steps=1")
    run.assert_same_training(train(), exactly=True)
    name, names = events(run.folder)
    assert name == "steps-2-2-rank0.pt.trace.json"
    assert {"step 2", "aten::mm"} <= names and not {"step 1", "step 3"} & names


def test_steps_that_the_run_never_reaches_are_reported(train, caplog):
    name, names = events(train("profiler.start_step=3", "profiler.steps=3").folder)
    assert name.startswith("steps-3-3-") and "step 3" in names
    assert "ended before steps 4 to 5" in caplog.text
    with pytest.raises(InputError, match="ends after step 3"):
        train("profiler.start_step=4")


def test_a_resumed_run_reports_the_steps_before_it(train, caplog, tmp_path):
    train("max_steps=2", "lr_scheduler.name=constant", folder=tmp_path)
    more = ("lr_scheduler.name=constant", "resume_from_checkpoint=true", "profiler.steps=2")
    assert events(train(*more, folder=tmp_path).folder)[0].startswith("steps-3-3-")
    assert "resumed after step 2" in caplog.text
