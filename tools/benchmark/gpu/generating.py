"""Times greedy generation from random prompts. Arguments: FILE LIBRARY MODEL DEVICE PROMPTS NEW_TOKENS"""

import json
import random
import sys
import time
from pathlib import Path

import ft_memory
from tools.benchmark.peers.generators import with_ft, with_transformers

# About as long as GSM8K's questions in a chat template.
_SHORTEST, _LONGEST = 60, 140
_TURNS = 2


def main() -> None:
    file, library, model, device, *sizes = sys.argv[1:]
    (count, tokens), draw = map(int, sizes), random.Random(0)
    prompts = [draw.choices(range(256), k=draw.randint(_SHORTEST, _LONGEST)) for _ in range(count)]
    if library == "ft":
        generate = with_ft(Path(model), "auto", device)
    else:
        generate = with_transformers(Path(model), "bf16", count, device=device)
    generate(prompts, 2)
    seconds = []
    for _ in range(_TURNS):
        started = time.perf_counter()
        written = sum(map(len, generate(prompts, tokens)))  # Reading the ids waits for the device.
        seconds.append(time.perf_counter() - started)
    figures = {"tokens": written, "tokens_per_s": written / min(seconds)}
    Path(file).write_text(json.dumps(figures | {"peak_bytes": ft_memory.peak_memory_bytes(device)}))


if __name__ == "__main__":
    main()
