"""ft against TRL + PEFT and torchtune: SmolLM2-135M on one row of 2,048 tokens a step.

The rows are plain text cut from an Alpaca file's answers, so every token but the first is a target.
"""

import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tools.benchmark.harness.labels import label_text, load_tokenizer
from tools.benchmark.harness.options import MODEL
from tools.benchmark.harness.public_data import add_alpaca_option, read_alpaca
from tools.benchmark.harness.rows import write_rows
from tools.benchmark.peers.comparison import Comparison, Workload

ROW_TOKENS = 2048


def cut_texts(text: str, tokenizer: Any, row_tokens: int) -> Iterator[str]:
    """Pieces of `text` that make rows of exactly `row_tokens`, with the tokens that start and end a row."""
    ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    length = row_tokens - len(label_text("", tokenizer)["input_ids"])
    for start in range(0, len(ids), length):
        piece = tokenizer.decode(ids[start : start + length])
        # A cut inside a word or a character can tokenise in another way.
        if len(label_text(piece, tokenizer)["input_ids"]) == row_tokens:
            yield piece


def main() -> None:
    comparison = Comparison(__doc__, step_rows=1, steps=4, large=True)
    add_alpaca_option(comparison.parser)
    args = comparison.parser.parse_args()

    answers = "\n\n".join(row["output"] for row in read_alpaca(args.data, count=None))
    texts = itertools.islice(cut_texts(answers, load_tokenizer(MODEL), ROW_TOKENS), args.steps)
    with tempfile.TemporaryDirectory() as folder:
        train = write_rows(Path(folder, "train.jsonl"), ({"text": text} for text in texts))
        comparison.run(Workload(f"{MODEL} on {args.steps} rows of {ROW_TOKENS:,} tokens", MODEL, train), args)


if __name__ == "__main__":
    main()
