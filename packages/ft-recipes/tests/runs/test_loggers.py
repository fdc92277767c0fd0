"""The real libraries, on local folders."""

import contextlib
import importlib.util
import json
import os

import pytest

import ft_models
from ft_recipes import InputError, Run, load_config
from ft_recipes.runs import loggers

_OFFLINE = {
    "DO_NOT_TRACK": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_X_DISABLE_META": "true",
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_MACHINE_INFO": "true",
}


@pytest.fixture(autouse=True)
def _offline(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    folders = {f"WANDB_{kind}_DIR": str(tmp_path) for kind in ("CACHE", "CONFIG", "DATA")}
    for name, value in (_OFFLINE | folders).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def broken_and_resumed(train, tmp_path):
    """Six steps, of which the third is taken twice."""

    def stop(record):
        if record.step == 3:
            raise InterruptedError

    def run(logger):
        keys = f"metric_logger={logger}", "batch_size=1", "max_steps=6", "save_every_n_steps=2"
        keys += "val_fraction=0.1", "report_samples=0", "resume_from_checkpoint=true"
        with contextlib.suppress(InterruptedError):
            train(*keys, folder=tmp_path / "run", on_step=stop)
        return train(*keys, folder=tmp_path / "run")

    return run


def test_tensorboard(broken_and_resumed):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run = broken_and_resumed("tensorboard")
    found = events.EventAccumulator(str(run.folder / "tensorboard")).Reload()
    assert [event.step for event in found.Scalars("loss")] == run.column("step")
    assert [event.value for event in found.Scalars("loss")] == pytest.approx(run.column("loss"))
    assert found.Scalars("val_loss")[-1].value == pytest.approx(run.summary["val_loss"])


def test_mlflow(broken_and_resumed, tmp_path):
    mlflow = pytest.importorskip("mlflow")
    store = (tmp_path / "store").as_uri()
    run = broken_and_resumed(f"[{{name: mlflow, experiment_name: demo, tracking_uri: '{store}'}}]")
    client = mlflow.MlflowClient(store)
    (found,) = client.search_runs([client.get_experiment_by_name("demo").experiment_id])
    losses = {metric.step: metric.value for metric in client.get_metric_history(found.info.run_id, "loss")}
    assert losses == dict(zip(run.column("step"), run.column("loss"), strict=True))
    assert (found.info.status, found.data.params["optimizer.lr"]) == ("FINISHED", "0.01")
    assert found.data.params["dataset.path"] == "rows.jsonl"
    assert str(tmp_path.parent) not in repr(found.data)
    assert found.data.metrics["summary/val_loss"] == run.summary["val_loss"]


def test_mlflow_needs_no_option(train, caplog):
    pytest.importorskip("mlflow")
    assert "mlflow" in json.loads((train("metric_logger=mlflow").folder / "loggers.json").read_text())["ids"]
    assert "logger failed" not in caplog.text


def wandb_records(file):
    """A .wandb file is a LevelDB log: after its header, pieces with 7-byte heads in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, whole = file.read_bytes(), 7, b""
    while place + 7 <= len(data):
        if (left := -place % 2**15) and left < 7:
            place += left
            continue
        size, kind = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
        whole += data[place + 7 : place + 7 + size]
        place += 7 + size
        if kind in (1, 4):
            yield Record.FromString(whole)
            whole = b""


def test_wandb(broken_and_resumed, tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    monkeypatch.delenv("WANDB_X_DISABLE_META")
    try:
        run = broken_and_resumed("{name: wandb, project: demo}")
    finally:
        wandb.teardown()
    records = [
        record for file in run.folder.glob("wandb/offline-run-*/*.wandb") for record in wandb_records(file)
    ]
    lines = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]
    assert {line["step"]: line["loss"] for line in lines} == dict(
        zip(run.column("step"), run.column("loss"), strict=True)
    )
    ((project, _),) = {
        (record.run.project, record.run.run_id) for record in records if record.HasField("run")
    }
    assert project == "demo"
    assert not [record for record in records if str(tmp_path.parent) in str(record)]
    assert not list(run.folder.glob("wandb/offline-run-*/files/*"))


@pytest.mark.parametrize("method", ["__init__", "log", "close"])
def test_a_failing_logger_ends_no_run(train, monkeypatch, caplog, method):
    pytest.importorskip("tensorboard")

    def fail(*arguments, **options):
        raise ConnectionError("gone")

    monkeypatch.setattr(loggers._TensorBoard, method, fail)
    assert train("metric_logger=[tensorboard]").summary["steps"] == 3
    assert caplog.text.count("The tensorboard logger failed") == 1


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("wandb", "pip install wandb"),
        ("tensorbord", "Did you mean tensorboard"),
        ("{project: demo}", "Name one of"),
        ("{name: mlflow, project: demo}", "no option project"),
        ("[mlflow, mlflow]", "twice"),
    ],
)
def test_a_logger_that_cannot_work_is_refused_before_loading(train, tmp_path, monkeypatch, value, words):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name == "wandb" else find(name, *rest)
    )
    monkeypatch.delattr(ft_models, "Weights")
    with pytest.raises(InputError, match=words):
        train(f"metric_logger={value}", folder=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.fixture
def tracker(monkeypatch):
    """Stands in for MLflow's server, which fails quoting the password. Returns the addresses asked for."""
    pytest.importorskip("mlflow")
    addresses = []

    def refuse(self, start, tracking_uri):
        addresses.append(tracking_uri)
        raise ConnectionError(
            f"{tracking_uri} does not know the password s3cret" * ("s3cret" in tracking_uri)
        )

    monkeypatch.setattr(loggers._MLflow, "__init__", refuse)
    return addresses


def test_a_password_is_used_but_never_written_and_a_resume_asks_for_it(train, tracker, monkeypatch, caplog):
    address = "https://me:s3cret@tracker.invalid/runs"
    run = train(f"metric_logger={{name: mlflow, tracking_uri: '{address}'}}")
    assert "logger failed" in caplog.text
    assert "s3cret" not in caplog.text

    def resume(epochs):
        keys = ["resume_from_checkpoint=true", f"epochs={epochs}"]
        list(Run("lora-single", load_config("lora-single", run.folder / "config.yaml", keys)).train())

    with pytest.raises(InputError, match=r"MLFLOW_TRACKING_URI.*MLFLOW_TRACKING_PASSWORD"):
        resume(2)
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", "s3cret")
    resume(2)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
    resume(3)
    assert tracker == [address, "https://tracker.invalid/runs", address]
    assert not [file for file in run.folder.rglob("*") if file.is_file() and b"s3cret" in file.read_bytes()]
