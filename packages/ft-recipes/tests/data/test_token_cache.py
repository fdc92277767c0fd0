"""The cache saves time and never changes a result."""

import gc
import json
import multiprocessing
import os
import shutil
import subprocess
import sys

import pytest

from ft_models.text import load_tokenizer
from ft_recipes.data import DatasetConfig, load_data
from ft_recipes.errors import InputError, RunError

ROWS = [{"question": f"Q{number}", "answer": "x" * 500} for number in range(400)]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def load_counting(path, tokenizer, *, progress=None, max_seq_len=4096, **settings):
    """Returns the dataset, and the counts that `progress` got."""
    counts = []
    train, _ = load_data(
        [DatasetConfig(path=path, **settings)],
        [],
        tokenizer=tokenizer,
        max_seq_len=max_seq_len,
        val_fraction=None,
        seed=0,
        progress=progress or counts.append,
    )
    return train, counts


def test_the_same_content_is_tokenised_once(write, tokenizer):
    first, counts = load_counting(write(ROWS), tokenizer)
    assert len(counts) > 1
    assert counts == sorted(counts)
    assert counts[-1] == len(ROWS)

    again, counts = load_counting(write(ROWS, "moved.jsonl"), tokenizer)
    assert (again.fingerprint, counts) == (first.fingerprint, [])
    assert load_counting(write(ROWS), tokenizer, max_seq_len=100, packed=True)[1] == []


def test_a_changed_file_of_the_same_size_and_time(write, load, shown):
    path = write([{"text": "Old"}])
    before = path.stat()
    load(path)
    write([{"text": "New"}])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert shown(load(path)) == ["N«ew>»"]


def test_a_changed_template_or_tokenizer_in_the_same_folder(write, load, tiny_model, tmp_path):
    path = write([{"question": "a", "answer": "b"}])
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    fingerprints = {load(path, tokenizer=load_tokenizer(folder)).fingerprint}

    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    )
    fingerprints.add(load(path, tokenizer=load_tokenizer(folder)).fingerprint)

    published = json.loads((folder / "tokenizer.json").read_bytes())
    vocabulary = published["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (folder / "tokenizer.json").write_text(json.dumps(published))
    fingerprints.add(load(path, tokenizer=load_tokenizer(folder)).fingerprint)

    assert len(fingerprints) == 3


@pytest.mark.parametrize("name", ["tokens.bin", "documents.bin", "summary.json"])
def test_a_cut_entry_is_built_again(name, write, load, shown, cache):
    path = write(ROWS[:3])
    expected = shown(load(path))
    (file,) = cache.rglob(name)
    file.write_bytes(file.read_bytes()[:-8])
    assert shown(load(path)) == expected


@pytest.mark.parametrize("name", ["tokens.bin", "documents.bin", "summary.json", "checksum"])
def test_an_entry_with_a_changed_byte_is_built_again(name, write, tokenizer, cache):
    path = write(ROWS[:3])
    load_counting(path, tokenizer)
    (file,) = cache.rglob(name)
    sound = file.read_bytes()
    file.write_bytes(sound[:12] + bytes([sound[12] ^ 1]) + sound[13:])
    (file.parent / ".DS_Store").touch()
    assert load_counting(path, tokenizer)[1] == [3]
    assert file.read_bytes() == sound


@pytest.mark.skipif(os.name != "posix", reason="needs file modes")
def test_the_cache_is_private(write, load, cache):
    (cache / "tokens").mkdir(parents=True)
    (cache / "tokens").chmod(0o755)
    load(write(ROWS[:1]))
    assert {(path.is_dir(), path.stat().st_mode & 0o777) for path in cache.rglob("*")} == {
        (True, 0o700),
        (False, 0o600),
    }


def test_entries_used_longest_ago_go_unless_they_are_in_use(write, tokenizer, cache, monkeypatch):
    def is_built(number):
        counts = load_counting(write(ROWS[number:][:150], f"{number}.jsonl"), tokenizer)[1]
        gc.collect()
        return bool(counts)

    in_use, _ = load_counting(write(ROWS[100:250]), tokenizer)
    size = sum(file.stat().st_size for file in cache.glob("tokens/*/*"))
    monkeypatch.setenv("FT_CACHE_LIMIT", f"{3.5 * size / 2**20:.4f}MiB")
    others = [write("mine", f"cache/tokens/{name}") for name in ("notes/tokens.bin", "0" * 32 + "/notes.txt")]
    killed = write("half", f"cache/tokens/{'1' * 32}.partial/tokens.bin")

    assert [is_built(number) for number in (1, 2, 1, 3, 1, 2)] == [True, True, False, True, False, True]
    assert load_counting(write(ROWS[100:250]), tokenizer)[1] == []
    assert len(in_use) == 150
    assert all(file.exists() for file in others)
    assert not killed.parent.exists()


def test_a_limit_that_is_no_size(write, load, monkeypatch):
    monkeypatch.setenv("FT_CACHE_LIMIT", "plenty")
    with pytest.raises(InputError, match="FT_CACHE_LIMIT"):
        load(write(ROWS[:1]))


def test_a_file_that_changes_while_it_is_read_leaves_nothing_behind(write, tokenizer, cache):
    path = write(ROWS)
    with pytest.raises(InputError, match="changed while it was being read"):
        load_counting(path, tokenizer, progress=lambda _: os.utime(path, ns=(0, 0)))
    assert not list(cache.rglob("*.bin"))


def test_a_cache_that_cannot_be_written(write, load, cache):
    cache.write_text("a file, not a folder")
    with pytest.raises(RunError, match="set FT_CACHE_DIR"):
        load(write(ROWS[:1]))


def test_a_cache_under_an_unknown_home_is_taken_as_written(write, load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FT_CACHE_DIR", "~no-such-user/cache")
    load(write(ROWS[:1]))
    assert (tmp_path / "~no-such-user/cache/tokens").is_dir()


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_processes_that_start_together_share_one_build(write, tiny_model):
    script = """
import json, multiprocessing, sys
from ft_models.text import load_tokenizer
from ft_recipes.data import DatasetConfig, load_data

def work(_):
    counts, tokenizer = [], load_tokenizer(sys.argv[1])
    barrier.wait()
    train, _ = load_data([DatasetConfig(path=sys.argv[2])], [], tokenizer=tokenizer, max_seq_len=4096,
                         val_fraction=None, seed=0, progress=counts.append)
    heavy = {"pandas", "pyarrow", "openpyxl", "datasets", "transformers"} & sys.modules.keys()
    return train.fingerprint, bool(counts), list(heavy)

context = multiprocessing.get_context("fork")
barrier = context.Barrier(3)
with context.Pool(3) as pool:
    print(json.dumps(pool.map(work, range(3), chunksize=1)))
"""
    command = [sys.executable, "-c", script, tiny_model(), write(ROWS)]
    results = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    fingerprints, built, heavy_imports = zip(*results, strict=True)
    assert len(set(fingerprints)) == 1
    assert sum(built) == 1
    assert not any(heavy_imports)
