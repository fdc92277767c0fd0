"""Seconds from launching a LoRA run of the cached SmolLM2-135M on 64 Alpaca rows to the start of its first step.

That is when the first line of metrics.jsonl appears, less that step's own seconds. `ft-cold` has an empty token
cache and `ft-warm` a filled one. `import-torch` is the least that any candidate could take.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from tools.benchmark.harness.options import MODEL, benchmark_parser, positive, save_json
from tools.benchmark.harness.public_data import ALPACA_STEP_ROWS, add_alpaca_option, read_alpaca
from tools.benchmark.harness.report import print_table
from tools.benchmark.harness.rows import read_jsonl, write_rows
from tools.benchmark.harness.runs import Command, InEnvironment, ft_command, start
from tools.benchmark.harness.turns import take_turn
from tools.benchmark.peers.commands import trl_command

CANDIDATES = ("import-torch", "ft-cold", "ft-warm", "trl")


def seconds_to_first_step(command: Command) -> float:
    with tempfile.TemporaryDirectory() as folder:
        metrics = Path(folder, "metrics.jsonl")
        launched = time.perf_counter()
        with start(command, Path(folder)) as process:
            try:
                take_turn(process, metrics, step=1)
                elapsed = time.perf_counter() - launched
                if status := process.poll():
                    raise SystemExit(f"Exit status {status} from: {process.args!r}")
            finally:
                process.kill()
        return elapsed - read_jsonl(metrics)[0]["seconds"]


def seconds_to_import_torch() -> float:
    launched = time.perf_counter()
    # An ordinary exit would add the time to unload torch.
    subprocess.run([sys.executable, "-c", "import os, torch; os._exit(0)"], check=True)
    return time.perf_counter() - launched


def main() -> None:
    parser = benchmark_parser(__doc__, CANDIDATES)
    add_alpaca_option(parser)
    parser.add_argument("--repeats", type=positive, default=3)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        train = write_rows(Path(folder, "train.jsonl"), read_alpaca(args.data))
        data = [f"model={MODEL}", f"dataset.path={train}", f"batch_size={ALPACA_STEP_ROWS}", "shuffle=false"]
        trl = trl_command(f"--model={MODEL}", f"--train={train}", f"--accumulation={ALPACA_STEP_ROWS}")

        def launch_ft(cache: str) -> float:
            command = InEnvironment(ft_command("lora-single", *data), variables={"FT_CACHE_DIR": cache})
            return seconds_to_first_step(command)

        warm_cache = tempfile.mkdtemp(dir=folder)
        launches: dict[str, Callable[[], float]] = {
            "import-torch": seconds_to_import_torch,
            "ft-cold": lambda: launch_ft(tempfile.mkdtemp(dir=folder)),
            "ft-warm": lambda: launch_ft(warm_cache),
            "trl": lambda: seconds_to_first_step(trl),
        }
        # Untimed: it fetches the model, and fills the token cache and the system's file cache.
        launch_ft(warm_cache)
        rounds = [{name: launches[name]() for name in args.only} for _ in range(args.repeats)]

    seconds = {name: [each[name] for each in rounds] for name in args.only}
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    cells = {
        name: [f"{value:.2f}" for value in (medians[name], min(times), max(times))]
        for name, times in seconds.items()
    }
    ratios = {
        f"Seconds, {ours} over {other}": medians[ours] / medians[other]
        for ours in ("ft-cold", "ft-warm")
        for other in ("import-torch", "trl")
        if ours in medians and other in medians
    }
    title = f"Seconds to the first step, over {args.repeats} launches"
    print_table(title, ["Candidate", "Median", "Least", "Most"], cells, ratios)
    save_json(args.json, {"seconds": seconds, "ratios": ratios})


if __name__ == "__main__":
    main()
