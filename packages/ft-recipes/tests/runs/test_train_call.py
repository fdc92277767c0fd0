import json
import sys

import datasets
import pytest

import ft_recipes
from ft_recipes import InputError
from ft_recipes.inference import evaluate, load_eval_config
from ft_recipes.results import find_result

ROWS = [{"input": f"{number} + 1", "output": f"It is {number + 1}."} for number in range(6)]
HELD_OUT = [{"input": "9 + 1", "output": "It is 10."}]


@pytest.fixture
def call(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    usual = {"model": tiny_model(), "device": "cpu", "batch_size": 3, "report_samples": 0, "progress": False}
    return lambda **keys: ft_recipes.train("lora-single", **usual | keys)


def upper(batch):
    return {"input": batch["input"], "output": [text.upper() for text in batch["output"]]}


def test_every_form_of_the_same_rows_trains_alike(call, finished, tmp_path):
    file = tmp_path / "rows.jsonl"
    file.write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    renamed = [{"q": row["input"], "a": row["output"]} for row in ROWS]
    forms = [
        *(file, str(file), ROWS, iter(ROWS), [ROWS], datasets.Dataset.from_list(ROWS)),
        datasets.Dataset.from_list(HELD_OUT + ROWS).select(range(1, 7)),
        {"path": renamed, "column_map": {"input": "q", "output": "a"}},
    ]
    for number, form in enumerate(forms):
        summary = call(dataset=form, dataset_val=HELD_OUT, output_dir=f"run{number}")
        assert summary == finished(tmp_path / f"run{number}").summary
        finished(tmp_path / f"run{number}").assert_same_training(finished(tmp_path / "run0"), exactly=True)


def test_a_dataset_is_read_as_it_shows_itself(call, finished, tmp_path):
    call(dataset=datasets.Dataset.from_list(ROWS).with_transform(upper), output_dir="a")
    call(dataset=[row | {"output": row["output"].upper()} for row in ROWS], output_dir="b")
    finished(tmp_path / "a").assert_same_training(finished(tmp_path / "b"), exactly=True)


def test_a_run_on_rows_is_resumed_repeated_and_measured(call, finished, tmp_path):
    keys = {"dataset": ROWS, "dataset_val": HELD_OUT, "lr_scheduler": {"name": "constant"}}
    call(**keys)
    (folder,) = tmp_path.glob("runs/*")
    summary = call(**keys, epochs=2, output_dir=folder, resume_from_checkpoint=True)
    assert evaluate(find_result(folder), load_eval_config([]))["loss"] == pytest.approx(
        summary["val_loss"], abs=1e-4
    )
    ft_recipes.train("lora-single", folder / "config.yaml", output_dir="again", progress=False)
    finished(folder).assert_same_training(finished(tmp_path / "again"), exactly=True)

    kept = sorted(folder.rglob("*"))
    with pytest.raises(InputError, match="data changed"):
        call(**keys | {"dataset": ROWS[::-1]}, epochs=3, output_dir=folder, resume_from_checkpoint=True)
    assert set(kept) <= set(folder.rglob("*"))


def test_the_bar_counts_the_steps(call, capsys):
    call(dataset=ROWS, dataset_val=HELD_OUT, progress=True)
    last = capsys.readouterr().err.strip().rpartition("\r")[2]
    assert "2/2" in last
    assert "val_loss=" in last


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"dataset": [*ROWS, {"input": "No answer"}]}, r"^dataset, line 7"),
        ({"dataset": [*ROWS, 3]}, r"dataset\[6\] is a int"),
        ({"dataset": [[{"role": "user", "content": "Hi"}]]}, r"dataset\[0\] is a list"),
        ({"dataset": ROWS, "dataset_val": [{"input": object()}]}, r"dataset_val\[0\] cannot be written"),
        ({"dataset": datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS))}, "has the splits train"),
        ({"dataset": []}, "^dataset"),
        ({"dataset": ROWS, "epoch": 2}, "epochs"),
    ],
)
def test_a_refused_call_leaves_nothing(call, tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        call(**keys, output_dir="runs/a")
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such permissions.")
def test_given_rows_are_private(call, tmp_path):
    call(dataset=ROWS, output_dir="run")
    assert (tmp_path / "run/given-rows").stat().st_mode & 0o777 == 0o700
