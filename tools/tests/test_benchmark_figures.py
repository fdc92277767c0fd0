import json

import pytest

from tools.benchmark import alpaca, learning
from tools.benchmark.compile_times import steady_seconds
from tools.benchmark.options import benchmark_parser
from tools.benchmark.report import SPEED_AND_MEMORY, publish, require_same_tokens
from tools.benchmark.runs import Run


def run(speed, peak, tokens=1000):
    summary = {
        "tokens": tokens,
        "train_seconds": tokens / speed,
        "tokens_per_s": speed,
        "peak_memory_bytes": peak,
    }
    return Run(summary, [{"step": 1, "loss": 1.5}])


def test_ft_is_compared_with_the_fastest_and_the_leanest_peer_of_its_kind():
    runs = {
        "ft-lora": run(200, 10),
        "ft-qlora": run(180, 8),
        "ft-full": run(150, 6),
        "trl-lora-4": run(50, 80),
        "trl-lora-1x4": run(100, 25),
        "trl-lora-1x4-checkpointing": run(80, 20),
        "trl-full-1x4": run(120, 15),
    }
    assert alpaca.ratios(runs) == {
        "Tokens/s, ft-lora over trl-lora-1x4": 2.0,
        "Peak memory, ft-lora over trl-lora-1x4-checkpointing": 0.5,
        "Tokens/s, ft-qlora over ft-lora": 0.9,
        "Peak memory, ft-qlora over ft-lora": 0.8,
        "Tokens/s, ft-full over trl-full-1x4": 1.25,
        "Peak memory, ft-full over trl-full-1x4": 0.4,
    }


def test_no_ratio_without_both_sides():
    assert alpaca.ratios({"ft-lora": run(200, 10), "trl-full-1x4": run(100, 20)}) == {}


def test_different_token_counts_fail_the_benchmark():
    require_same_tokens({"a": run(1, 1), "b": run(2, 2)})
    with pytest.raises(SystemExit, match="1001"):
        require_same_tokens({"a": run(1, 1), "b": run(1, 1, tokens=1001)})


def test_peers_run_in_bf16_only_where_it_is_native():
    assert not any("--bf16" in arguments for arguments in alpaca.trl_candidates(False).values())
    assert "--bf16" in alpaca.trl_candidates(True)["trl-lora-1x4-bf16"]


def test_steady_time_leaves_out_compilation_and_late_recompilation():
    assert steady_seconds([31, 2, 1, 12, 1, 2], batches=2) == 9


def test_report_is_a_table_and_json(tmp_path, capsys):
    publish("Title", {"a": run(200, 2**31)}, SPEED_AND_MEMORY, {"Gain": 1.5}, tmp_path / "out.json")
    printed = capsys.readouterr().out
    assert "| a | 1,000 | 5.0 | 200.0 | 2.00 | 2.15 | 1.5000 |" in printed
    assert "- Gain: 1.50×" in printed
    saved = json.loads((tmp_path / "out.json").read_text())
    assert saved["runs"]["a"]["summary"]["peak_memory_bytes"] == 2**31


def test_only_refuses_an_unknown_candidate(capsys):
    parser = benchmark_parser(None, ["a", "b", "c"])
    assert parser.parse_args(["--only", "c,a"]).only == ["c", "a"]
    with pytest.raises(SystemExit):
        parser.parse_args(["--only", "a,d"])
    assert "no d; choose from a, b, c" in capsys.readouterr().err


def test_alpaca_input_follows_the_instruction_after_a_blank_line(tmp_path):
    rows = [{"instruction": "Add.", "input": extra, "output": "3"} for extra in ("", "1 2")]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    assert [row["input"] for row in alpaca.read_rows(tmp_path / "rows.json")] == ["Add.", "Add.\n\n1 2"]


def test_e2e_split_takes_every_twentieth_row_and_holds_out_the_end(tmp_path):
    (tmp_path / "rows.csv").write_text("mr,ref\n" + "".join(f"{row},text\n" for row in range(3900)))
    train, val = learning.split(tmp_path / "rows.csv")
    assert [int(row["input"]) for row in train] == list(range(0, 3840, 20))
    assert [int(row["input"]) for row in val] == [3840, 3860, 3880]
