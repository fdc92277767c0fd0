import sys
from pathlib import Path

import pytest

import ft_distributed
from ft_distributed import processes


def launch(task, folder):
    script = str(Path(__file__).with_name("foreign_model.py"))
    ft_distributed.launch([sys.executable, script, task, str(folder)], device="cpu", nproc_per_node="2")


def test_a_tied_foreign_model_shards_loads_and_checkpoints(tmp_path):
    launch("check_sharding", tmp_path)
    assert [file.suffix for file in tmp_path.iterdir()] == [".safetensors"] * 2


def test_one_ranks_error_ends_a_busy_rank_and_is_the_reported_cause(tmp_path):
    with pytest.raises(
        ft_distributed.RankFailure, match=r"(?s)Rank 1 failed.*ZeroDivisionError: the real cause"
    ):
        launch("fail_on_rank_1", tmp_path)


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("gpu[03-05,9],cpu1", "gpu03"), ("a,b[1-2]", "a"), ("r[1,2]n[7-8]", "r1n7"), ("solo", "solo")],
)
def test_the_first_host_of_a_slurm_node_list(nodes, first):
    assert processes.first_host(nodes) == first


@pytest.mark.parametrize(("count", "threads"), [(1, 8), (3, 2), (16, 1)])
def test_processes_share_the_cores(monkeypatch, count, threads):
    monkeypatch.setattr(processes.os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(processes.torch, "get_num_threads", lambda: 8)
    assert processes.threads_each(count) == threads
