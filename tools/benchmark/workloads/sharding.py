"""Memory and scaling of a full fine-tune of a random 500M Llama: one process against two, a thread each.

The peak is the highest of any rank, loading and saving included.
"""

import tempfile
from pathlib import Path

from tools.benchmark.harness.options import benchmark_parser
from tools.benchmark.harness.random_model import write_random_model
from tools.benchmark.harness.report import SPEED_AND_MEMORY, compare, publish, require_same_tokens
from tools.benchmark.harness.rows import write_text_rows
from tools.benchmark.harness.runs import run_ft
from tools.benchmark.harness.shapes import llama

CONFIG = llama(width=1536, inner=4096, blocks=16, heads=12, key_heads=4, vocabulary=32000, tied=False)
STEPS, GLOBAL_BATCH, ROW_TOKENS = 3, 2, 128
CANDIDATES = {
    "one-process": ["full-single", f"batch_size={GLOBAL_BATCH}"],
    "two-processes": ["full-distributed", "--nproc_per_node", "2", f"batch_size={GLOBAL_BATCH // 2}"],
}


def main() -> None:
    args = benchmark_parser(__doc__, CANDIDATES).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = write_random_model(CONFIG, Path(folder, "model"))
        rows = write_text_rows(Path(folder, "rows.jsonl"), [ROW_TOKENS] * GLOBAL_BATCH * STEPS)
        settings = [f"model={model}", f"dataset.path={rows}", "shuffle=false"]
        runs = {
            name: run_ft(*CANDIDATES[name], *settings, env={"OMP_NUM_THREADS": "1"}) for name in args.only
        }
    title = f"Sharding: a random 500M Llama, {STEPS} full steps of {GLOBAL_BATCH} × {ROW_TOKENS} tokens"
    publish(title, runs, SPEED_AND_MEMORY, compare(runs, "two-processes", "one-process"), args.json)
    require_same_tokens(runs)


if __name__ == "__main__":
    main()
