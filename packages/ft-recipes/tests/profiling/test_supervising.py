"""Small stand-in processes end in each of the ways that a candidate can."""

import sys

import psutil
import pytest

from ft_recipes.profiling import supervising
from ft_recipes.profiling.job import Job
from ft_recipes.profiling.report import Measurement

# Like a launcher, it has a child in a session of its own. The file appears whole, once both run.
WITH_CHILD = """
import pathlib, subprocess, sys, time
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"], start_new_session=True)
pathlib.Path(sys.argv[1], f"{child.pid}.pid").touch()
time.sleep(100)
"""


@pytest.fixture
def job(tmp_path):
    fields = {"recipe": "lora-single", "overrides": [], "seq_len": None, "steps": 1, "warmup_steps": 1}
    return Job(folder=tmp_path, config_file=tmp_path / "given.yaml", **fields)


def supervise(job, code, timeout=100):
    return supervising.supervise(
        job, [sys.executable, "-c", code], {"WORD": "set"}, timeout, job.folder / "log"
    )


@pytest.mark.parametrize(
    ("code", "status", "reason"),
    [
        ("import os; os.kill(os.getpid(), 9)", "out_of_memory", "SIGKILL"),
        (
            "exit('Error: Rank 1 was killed, ran out of memory or lost its connection.')",
            "out_of_memory",
            "Rank 1",
        ),
        ("import os; exit(os.environ['WORD'])", "failed", "set See"),
        ("print('Error: too few GPUs'); exit(2)", "not_applicable", "too few GPUs"),
        ("pass", "failed", "status 0"),
    ],
)
def test_how_a_process_ended_is_told(job, code, status, reason):
    job.report(0, Measurement(peak_memory_bytes=5, ran={"compile": False}))
    result = supervise(job, code)
    assert result.status == status and reason in result.reason
    assert result.peak_memory_bytes is None and result.ran == {"compile": False}


def test_a_candidate_out_of_time_is_stopped(job):
    assert supervise(job, "import time; time.sleep(100)", timeout=0.2).status == "out_of_time"


def test_all_its_processes_are_stopped_before_the_machine_runs_out_of_memory(job, monkeypatch):
    monkeypatch.setattr(
        supervising, "free_host_memory", lambda: 0 if any(job.folder.glob("*.pid")) else 2**34
    )
    assert supervise(job, WITH_CHILD).status == "out_of_memory"
    (pid,) = (int(file.stem) for file in job.folder.glob("*.pid"))
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_the_rank_that_ran_out_of_memory_gives_the_cause(job):
    job.report(0, Measurement(status="failed", reason="Connection closed by peer", processes=2))
    job.report(1, Measurement(status="out_of_memory", reason="CUDA out of memory"))
    result = job.outcome()
    assert (result.status, result.reason, result.processes) == ("out_of_memory", "CUDA out of memory", 2)
