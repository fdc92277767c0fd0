"""With default settings, a run loses no work, trains on nothing damaged and deletes nothing of the user's."""

import itertools
import json
import logging
import shutil
import signal
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

import ft_recipes
from ft_recipes import InputError
from ft_recipes.credentials import masked
from ft_recipes.machine import placement
from ft_recipes.runs import saver
from ft_recipes.storage import identity

RESUME = "resume_from_checkpoint=true"
SEVEN_STEPS = ["batch_size=1", "lora.dropout=0.2"]


class Killed(BaseException):
    pass


def kill_after(step):
    def watch(record):
        if record.step == step:
            raise Killed

    return watch


def saved_steps(folder):
    return sorted(int(path.name.removeprefix("step-")) for path in folder.glob("checkpoints/step-*"))


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(saver, "time", SimpleNamespace(monotonic=lambda: clock.now))
    # Written at once, so that which saves happen does not depend on a thread.
    monkeypatch.setattr(saver, "free_host_memory", lambda: 0)
    return clock


def test_a_killed_run_of_one_epoch_goes_on_from_a_checkpoint_made_by_time(train, tmp_path, clock):
    def four_minutes_a_step(record):
        clock.now += 240
        kill_after(6)(record)

    with pytest.raises(Killed):
        train(*SEVEN_STEPS, folder=tmp_path, on_step=four_minutes_a_step)
    assert saved_steps(tmp_path) == [4]

    train(*SEVEN_STEPS, RESUME, folder=tmp_path).assert_same_training(train(*SEVEN_STEPS), exactly=True)


@pytest.mark.parametrize(("seconds_a_save", "expected"), [(1, [2, 3, 4, 5, 6, 7]), (100, [2, 6, 7])])
def test_saving_by_time_takes_at_most_a_twentieth(train, clock, monkeypatch, seconds_a_save, expected):
    def slow_save(*arguments):
        clock.now += seconds_a_save
        save_file(*arguments)

    monkeypatch.setattr(placement, "save_file", slow_save)
    tick = lambda record: setattr(clock, "now", clock.now + 600)  # noqa: E731
    assert saved_steps(train(*SEVEN_STEPS, "keep_last_n_checkpoints=9", on_step=tick).folder) == expected


@pytest.fixture
def killed(train, tiny_model, tmp_path):
    """A run on its own copy of the model, killed with checkpoints at steps 2 and 4."""
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    settings = [*SEVEN_STEPS, "save_every_n_steps=2", f"model={model}"]
    with pytest.raises(Killed):
        train(*settings, folder=tmp_path / "a", on_step=kill_after(5))

    def resume(*overrides):
        steps = []
        run = train(
            *settings, RESUME, *overrides, folder=tmp_path / "a", on_step=lambda r: steps.append(r.step)
        )
        return run, steps

    return SimpleNamespace(folder=tmp_path / "a", model=model, resume=resume)


def flip(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("place", ["tensor", "step", "format_version"])
def test_one_changed_byte_in_a_checkpoint_falls_back(train, killed, place, caplog):
    newest = killed.folder / "checkpoints/step-4"
    if place == "tensor":
        flip(newest / "state-1.safetensors", -3)
    else:
        label = f'"{place}": '.encode()
        flip(newest / "checkpoint.json", (newest / "checkpoint.json").read_bytes().index(label) + len(label))

    run, steps = killed.resume("keep_last_n_checkpoints=1")

    assert steps[0] == 3 and "step-4 is incomplete or damaged" in caplog.text
    run.assert_same_training(train(*SEVEN_STEPS), exactly=True)


def test_an_edited_config_of_the_base_is_refused_by_name(killed):
    config = json.loads((killed.model / "config.json").read_text())
    config["rope_parameters"]["rope_theta"] = 500.0
    (killed.model / "config.json").write_text(json.dumps(config))
    with pytest.raises(
        InputError, match=r"rope_theta in the base model's config\.json was 10000\.0 and is 500"
    ):
        killed.resume()


def test_a_changed_row_in_the_middle_of_a_weight_is_refused(killed):
    tensors = load_file(killed.model / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][50] += 0.01
    save_file(tensors, killed.model / "model.safetensors")
    with pytest.raises(InputError, match="the base model changed"):
        killed.resume()


def test_the_same_weights_in_other_files_are_the_same_model(killed, reference_model):
    model = reference_model(killed.model)
    original = (killed.model / "config.json").read_bytes()
    (killed.model / "model.safetensors").rename(killed.model / "old")
    model.save_pretrained(killed.model, max_shard_size="100KB")
    (killed.model / "config.json").write_bytes(original)
    assert killed.resume()[1] == [5, 6, 7]


def test_weights_are_read_for_their_checksum_only_when_they_are_new(train, tiny_model, tmp_path, monkeypatch):
    model, reads, checksum = shutil.copytree(tiny_model(), tmp_path / "model"), [], identity._checksum
    monkeypatch.setattr(identity, "_SETTLED_SECONDS", -1)
    monkeypatch.setattr(identity, "_checksum", lambda file: reads.append(file) or checksum(file))
    counts = []
    for change in (False, False, True):
        if change:
            flip(model / "model.safetensors", -4)
        train(f"model={model}", "max_steps=1")
        counts.append(len(reads))
    assert counts == [1, 1, 2]


@pytest.mark.parametrize("transfer", [shutil.copytree, shutil.move])
def test_a_copied_or_moved_run_goes_on_where_it_is(train, killed, tmp_path, finished, transfer):
    transfer(killed.folder, tmp_path / "b")
    config = ft_recipes.load_config("lora-single", tmp_path / "b/config.yaml", [RESUME])
    list(ft_recipes.Run("lora-single", config).train())

    assert not (killed.folder / "adapter").exists()
    finished(tmp_path / "b").assert_same_training(train(*SEVEN_STEPS), exactly=True)


def test_a_copys_config_overwrites_neither_folder_on_a_guess(killed, tmp_path):
    shutil.copytree(killed.folder, tmp_path / "b")
    assert ft_recipes.load_config("lora-single", tmp_path / "b/config.yaml").output_dir is None
    with pytest.raises(InputError, match="could mean"):
        ft_recipes.load_config("lora-single", tmp_path / "b/config.yaml", ["overwrite=true"])


def test_data_inside_a_run_moves_with_it(train, write_rows, tmp_path):
    (tmp_path / "a").mkdir()
    train(
        f"dataset.path={write_rows(tmp_path / 'a/rows.jsonl', [3, 4])}",
        "overwrite=true",
        folder=tmp_path / "a",
    )
    (tmp_path / "a").rename(tmp_path / "b")
    config = ft_recipes.load_config("lora-single", tmp_path / "b/config.yaml", [RESUME])
    run = ft_recipes.Run("lora-single", config)

    assert not list(run.train())
    assert run.summary["result"] == str(tmp_path / "b/adapter")


@pytest.mark.parametrize("damage", [b'{"step": 2, "lo\xff', b"[2]", b'{"step": "2"}'])
def test_a_damaged_line_of_the_metrics_loses_only_itself(killed, damage):
    lines = (killed.folder / "metrics.jsonl").read_bytes().splitlines()
    (killed.folder / "metrics.jsonl").write_bytes(b"\n".join([lines[0], damage, *lines[2:]]) + b"\n")
    assert killed.resume()[0].column("step") == [1, 3, 4, 5, 6, 7]


def test_overwrite_is_refused_for_data_that_a_pattern_reaches(train, write_rows):
    folder = train().folder
    rows = write_rows(folder / "checkpoints/mine.jsonl", [3, 4])
    with pytest.raises(InputError, match="is an input of this run"):
        train("overwrite=true", f"dataset.path={folder}/*/*.jsonl", folder=folder)
    assert rows.exists()


def test_overwrite_is_refused_for_a_model_that_links_reach(train, tmp_path):
    folder = train(recipe="full-single").folder
    for file in (folder / "model").iterdir():
        (tmp_path / file.name).symlink_to(file)
    with pytest.raises(InputError, match="is an input of this run"):
        train("overwrite=true", f"model={tmp_path}", folder=folder)
    assert (tmp_path / "model.safetensors").exists()


def test_a_users_files_among_results_and_checkpoints_survive_overwriting_and_pruning(train, tmp_path):
    train("epochs=2", folder=tmp_path)
    places = ["adapter", "checkpoints", "checkpoints/step-3", "checkpoints/step-6"]
    for number, place in enumerate(places):
        (tmp_path / place / f"mine-{number}.safetensors").write_text("mine")
    (tmp_path / "checkpoints/step-6/config.json").write_text("mine")

    again = train("overwrite=true", "epochs=4", "keep_last_n_checkpoints=1", folder=tmp_path)

    assert len(list(tmp_path.rglob("mine-*"))) == len(places)
    assert any(tmp_path.glob("checkpoints/*/config.json"))
    assert [file.parent.name for file in tmp_path.rglob("state-*")] == ["step-12"]
    torch.testing.assert_close(again.weights, train("epochs=4").weights, atol=0, rtol=0)


@pytest.mark.parametrize("recipe", ["lora-single", "full-single", "qat-single"])
def test_overwrite_leaves_nothing_of_the_earlier_result(train, tmp_path, recipe):
    train(recipe=recipe, folder=tmp_path)
    train("overwrite=true", folder=tmp_path)
    folders = itertools.filterfalse(lambda path: path.is_file(), tmp_path.iterdir())
    assert sorted(path.name for path in folders) == ["adapter", "checkpoints"]


def test_a_resume_keeps_the_dtype_that_an_fp16_checkpoint_was_held_in(train, tiny_model, tmp_path):
    model = f"model={tiny_model('float16')}"
    train(model, "dtype=bf16", "compute_dtype=fp32", folder=tmp_path)
    assert train(model, "compute_dtype=fp32", "epochs=2", RESUME, folder=tmp_path).summary["dtype"] == "bf16"


def test_checkpoints_by_time_leave_those_of_the_epochs(train, clock):
    def ten_minutes(record):
        clock.now += 600

    run = train("epochs=3", "keep_last_n_checkpoints=3", on_step=ten_minutes)
    assert saved_steps(run.folder) == [3, 6, 7, 8, 9]


def test_overwrite_forgets_a_checkpoint_that_was_linked_in(train, tmp_path):
    folder = train("epochs=2").folder
    (folder / "checkpoints/step-6").symlink_to(shutil.move(folder / "checkpoints/step-6", tmp_path))
    train("overwrite=true", folder=folder)

    assert saved_steps(folder) == [3]
    assert (tmp_path / "step-6/checkpoint.json").exists()


def test_a_run_among_the_data_hides_only_its_own_files(train, write_rows, tmp_path):
    (tmp_path / "a").mkdir()
    write_rows(tmp_path / "a/rows.jsonl", [3, 4, 5])
    write_rows(tmp_path / "more.jsonl", [6, 7])
    for epochs in (1, 2, 3):
        run = train(f"dataset.path={tmp_path}", f"epochs={epochs}", RESUME, folder=tmp_path / "a")
        assert run.summary["rows"] == 5


def test_a_token_after_an_at_sign_in_a_query_is_masked():
    assert "SECRET" not in masked("https://host:8443/api?user=me@example.org&token=SECRET")


def test_overwriting_a_copy_leaves_the_checkpoints_that_both_link_to(train, tmp_path):
    folder = train().folder
    (folder / "checkpoints").symlink_to(shutil.move(folder / "checkpoints", tmp_path / "scratch"))
    train("overwrite=true", "max_steps=1", folder=shutil.copytree(folder, tmp_path / "copy", symlinks=True))
    assert saved_steps(folder) == [3]


def test_a_config_that_the_user_wrote_into_a_run_is_kept(train):
    folder = train().folder
    train("overwrite=true", folder=folder)
    assert not list(folder.glob("earlier-*"))
    (folder / "config.yaml").write_text("# mine\nepochs: 1\n")
    train("overwrite=true", folder=folder)
    assert (folder / "earlier-result-1/config.yaml").read_text().startswith("# mine")


def test_chats_that_open_with_a_few_greetings_are_split_by_their_questions(base_settings, tmp_path):
    def chat(number):
        texts = [("hi", "hello")[number % 2], "Yes?", f"Question {number}", "Answer"]
        return {
            "messages": [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]
        }

    (tmp_path / "chats.jsonl").write_text("".join(json.dumps(chat(number)) + "\n" for number in range(40)))
    keys = [*base_settings, f"dataset.path={tmp_path / 'chats.jsonl'}", "val_fraction=0.1"]
    assert (
        ft_recipes.preview_data(ft_recipes.load_config("lora-single", None, keys))["validation"]["rows"] == 4
    )


def test_a_moved_runs_config_repeats_it_in_a_new_folder(killed, tmp_path):
    killed.folder.rename(tmp_path / "b")
    config = ft_recipes.load_config("lora-single", tmp_path / "b/config.yaml")
    assert config.output_dir is None


@pytest.mark.parametrize("overrides", [[], [RESUME], ["overwrite=true"]])
def test_an_output_dir_that_is_edited_in_a_runs_config_is_used(killed, tmp_path, overrides):
    file = shutil.copytree(killed.folder, tmp_path / "b") / "config.yaml"
    file.write_text(file.read_text().replace(str(killed.folder), str(tmp_path / "chosen")))
    assert ft_recipes.load_config("lora-single", file, overrides).output_dir == str(tmp_path / "chosen")


def test_warnings_from_before_a_resume_are_in_the_summary_and_the_report(train, tmp_path):
    def warn_then_stop(record):
        if record.step % 2:
            logging.getLogger("ft_memory").warning("Something odd in step %d.", record.step)
            signal.raise_signal(signal.SIGTERM)

    for resume in ([], [RESUME]):
        with pytest.raises(ft_recipes.RunError, match="was stopped"):
            train(*SEVEN_STEPS, *resume, folder=tmp_path, on_step=warn_then_stop)
    warnings = train(*SEVEN_STEPS, RESUME, folder=tmp_path).summary["warnings"]

    assert warnings == [f"Something odd in step {step}." for step in (1, 3)]
    assert "Something odd in step 1." in (tmp_path / "report.html").read_text(encoding="utf-8")
