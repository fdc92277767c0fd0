"""No secret or local path is written where it would be shared."""

import json
import logging
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

import ft_recipes
from ft_recipes.credentials import masked
from ft_recipes.results.export import export_hf
from ft_recipes.results.result import find_result
from ft_recipes.settings.files import as_yaml
from ft_recipes.storage.sharing import shareable


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("https://me:s3@c/ret@tracker:5000/a", "https://***@tracker:5000/a"),
        ("https://tracker:5000/a?token=x@y", "https://***@***"),
        ("postgresql+psycopg://me:two words@db/runs?sslpassword=x", "postgresql+psycopg://***@db/runs?***"),
        ("https://token@tracker", "https://***@tracker"),
        ("https://tracker:5000/a", "https://tracker:5000/a"),
        ("sqlite:///runs/me@work/store.db", "sqlite:///runs/me@work/store.db"),
    ],
)
def test_an_address_loses_only_what_may_be_secret(address, expected):
    assert masked({"a": [{"b": address}]}) == {"a": [{"b": expected}]}


def test_an_address_that_the_model_reads_is_stored_as_it_is():
    address = "https://shop.example/help?topic=1"
    keys = ["model=m", "dataset.path=d", f"dataset.system_prompt={address}"]
    assert address in as_yaml(ft_recipes.load_config("lora-single", None, keys))


def test_an_error_quotes_no_password():
    keys = ["model=m", "dataset.path=d", "metric_logger={name: mlfow, tracking_uri: 'https://me:s3cret@a/b'}"]
    with pytest.raises(ft_recipes.InputError, match=r"https://\*\*\*@a/b"):
        ft_recipes.check_config(ft_recipes.load_config("lora-single", None, keys), files=False)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/srv/Jo Doe/my rows/a.jsonl, line 3: cut.", "a.jsonl, line 3: cut."),
        ("See my rows/a.jsonl and ../my rows/b.jsonl.", "See a.jsonl and b.jsonl."),
        ("No room: '/mnt/other/x.bin' (~/cache/y)", "No room: 'x.bin' (y)"),
        ("dataset.path=/srv/Jo Doe/**/*.csv", "dataset.path=*.csv"),
        ("sqlite:////srv/Jo Doe/store.db", "store.db"),
        ("/srv/Jo Doe/my rows/", "my rows/"),
        ("an-org/a-model at 5 tokens/s, 1 / 2, </think>\\n, https://huggingface.co/a/b", None),
    ],
)
def test_a_path_keeps_only_its_last_name(text, expected):
    assert shareable(text, {"dataset": {"path": "/srv/Jo Doe/my rows/a.jsonl"}}) == (expected or text)


def test_the_report_and_an_export_hold_no_local_folder(train, tiny_model, write_rows, tmp_path):
    home = tmp_path / "Jo Private"
    model, rows = shutil.copytree(tiny_model(), home / "base"), write_rows(home / "rows.jsonl", [3, 4, 5])
    keys = [
        f"model={model}",
        f"dataset.path={rows}",
        f"dataset_val.path={rows}",
        "val_split=row",
        "report_samples=1",
    ]
    run = train(
        *keys, folder=home / "run", on_step=lambda _: logging.getLogger("ft_models").warning("See %s.", rows)
    )
    export_hf(find_result(run.folder), tmp_path / "export")
    assert f"See {rows}." in run.summary["warnings"]
    assert "See rows.jsonl." in (run.folder / "report.html").read_text(encoding="utf-8")
    for file in (run.folder / "report.html", run.folder / "samples.json", *(tmp_path / "export").iterdir()):
        assert b"Private" not in file.read_bytes()
        assert tmp_path.name.encode() not in file.read_bytes()


@pytest.mark.parametrize("recipe", ["lora-single", "qat-single"])
def test_no_result_or_export_quotes_a_row(train, recipe, tmp_path):
    rows = [{"input": f"Confidential question {n}", "output": f"Confidential answer {n}"} for n in range(6)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    folder = train(f"dataset.path={tmp_path / 'rows.jsonl'}", "val_fraction=0.3", recipe=recipe).folder
    export_hf(find_result(folder), folder / "export")

    quoting = [path for path in folder.rglob("*") if path.is_file() and b"Confidential" in path.read_bytes()]
    assert sorted(quoting) == [folder / "report.html", folder / "samples.json"]


@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere the temporary folder is private.")
@pytest.mark.parametrize(
    ("folder_mode", "file_mode", "expected"),
    [(0o755, 0o644, 0o644), (0o755, 0o640, 0o600), (0o700, 0o644, 0o600)],
)
def test_what_quotes_rows_is_no_more_readable_than_they_are(
    train, write_rows, request, folder_mode, file_mode, expected
):
    umask = os.umask(0o022)
    request.addfinalizer(lambda: os.umask(umask))
    with tempfile.TemporaryDirectory(dir="/tmp") as data:  # pytest's own folders are private.
        rows = write_rows(Path(data, "rows.jsonl"), [3, 4, 5, 6])
        rows.chmod(file_mode)
        rows.parent.chmod(folder_mode)
        folder = train(f"dataset.path={rows}", "val_fraction=0.25", "report_samples=1").folder
    for name in ("report.html", "samples.json", "summary.json"):
        assert (folder / name).stat().st_mode & 0o777 == expected
