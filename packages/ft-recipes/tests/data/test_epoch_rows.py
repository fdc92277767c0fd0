"""Truncation, packing, mixing and holding out."""

import json
import random
from collections import Counter

import pytest

from ft_recipes.data import DatasetConfig, describe_data, load_data
from ft_recipes.errors import InputError

# With one token a byte, ChatML puts this many tokens before the answer to a one-letter question.
PROMPT = 20


def pair(question, answer):
    return {"question": question, "answer": answer}


def texts(name, count):
    return [{"text": f"{name}{number}"} for number in range(count)]


def examples(dataset):
    return [(tuple(example.ids), tuple(example.labels)) for row in dataset for example in row]


@pytest.fixture
def load_both(tokenizer):
    def run(train, val=(), *, val_fraction=None, seed=0, max_seq_len=4096):
        train, val = ([DatasetConfig(**settings) for settings in side] for side in (train, val))
        return load_data(
            train, val, tokenizer=tokenizer, max_seq_len=max_seq_len, val_fraction=val_fraction, seed=seed
        )

    return run


def test_a_limit_that_cuts_nothing_changes_nothing(write, load):
    path = write([pair("Q", "Answer")])
    whole = load(path)
    tight = load(path, max_seq_len=whole.longest)
    assert examples(tight) == examples(whole)
    assert (tight.fingerprint, tight.truncated, tight.dropped) == (whole.fingerprint, 0, 0)


def test_long_rows_are_cut_or_dropped_and_reported(write, load, shown, caplog):
    dataset = load(
        write([pair("Q", "A"), pair("Q" * 50, "A"), pair("Q", "0123456789")]), max_seq_len=PROMPT + 4
    )
    assert shown(dataset) == ["<user\nQ>\n<assistant\n«A>»\n", "<user\nQ>\n<assistant\n«0123»"]
    assert (dataset.dropped, dataset.truncated, dataset.longest) == (1, 1, PROMPT + 4)
    assert (dataset.tokens, dataset.target_tokens) == (2 * PROMPT + 7, 6)
    assert "1 of 3 rows dropped" in caplog.text
    assert "1 of 3 rows truncated to max_seq_len=24, losing 8 tokens" in caplog.text


def test_no_row_left_is_refused(write, load):
    with pytest.raises(InputError, match="no row has a token to train on within max_seq_len=20"):
        load(write([pair("Q", "A")]), max_seq_len=PROMPT)


def test_packing_keeps_every_example_whole_and_fills_the_rows(write, load):
    rng = random.Random(0)
    path = write([pair("Q", "x" * rng.randint(1, 150)) for _ in range(300)])
    plain, packed = load(path, max_seq_len=512), load(path, max_seq_len=512, packed=True)

    assert Counter(examples(packed)) == Counter(examples(plain))
    assert all(labels[0] == -100 for _, labels in examples(packed))
    assert max(sum(len(example.ids) for example in row) for row in packed) <= 512
    assert packed.tokens / (512 * len(packed)) > 0.97
    assert (packed.tokens, packed.target_tokens) == (plain.tokens, plain.target_tokens)
    assert packed.fingerprint != plain.fingerprint


def test_an_example_goes_to_the_fullest_pack_that_takes_it(write, load):
    packed = load(
        write([{"text": "x" * (length - 1)} for length in (2, 9, 14, 9)]), max_seq_len=20, packed=True
    )
    assert [[len(example.ids) for example in row] for row in packed] == [[2, 9, 9], [14]]


@pytest.mark.parametrize("length", range(29, 34))
def test_a_long_text_is_split_so_that_each_target_is_trained_once(length, write, load):
    path = write([{"text": "".join(chr(65 + index) for index in range(length))}])
    ((_, whole),) = examples(load(path))
    packed = load(path, max_seq_len=11, packed=True)

    assert [label for _, labels in examples(packed) for label in labels[1:]] == list(whole[1:])
    assert all(labels[0] == -100 and 2 <= len(labels) <= 11 for _, labels in examples(packed))
    assert (packed.truncated, packed.dropped, packed.target_tokens) == (0, 0, length)
    assert sorted(examples(load(path, max_seq_len=11))) == sorted(examples(packed))
    assert load(path, max_seq_len=11, truncate_texts=True).truncated == 1


@pytest.mark.parametrize(
    ("weights", "counts"),
    [((None, None), (20, 6)), ((1, 1), (20, 20)), ((0.25, 0.75), (20, 60)), ((10, None), (60, 6))],
)
def test_weights_are_shares_and_leave_no_row_out(weights, counts, write, load_both, shown):
    paths = [write(texts("a", 20), "a.jsonl"), write(texts("b", 6), "b.jsonl")]
    train, _ = load_both(
        [{"path": path, "weight": weight} for path, weight in zip(paths, weights, strict=True)]
    )
    seen = Counter(shown(train))

    assert len(seen) == 26
    for name, count in zip("ab", counts, strict=True):
        repeats = [times for text, times in seen.items() if text.startswith(name)]
        assert sum(repeats) == count
        assert max(repeats) - min(repeats) <= 1


def test_absurd_weights_are_refused(write, load_both):
    with pytest.raises(InputError, match="more than 1,000 times"):
        load_both([{"path": write(texts("a", 2)), "weight": weight} for weight in (1e-300, 1e300)])


def test_val_fraction_is_a_seeded_partition_in_file_order(write, load, load_both, shown):
    path = write(texts("a", 100))
    everything = shown(load(path))
    train, val = map(shown, load_both([{"path": path}], val_fraction=0.1))

    assert len(val) == 10
    assert train == [text for text in everything if text not in val]
    assert val != everything[:10]
    assert shown(load_both([{"path": path}], val_fraction=0.1)[1]) == val
    assert shown(load_both([{"path": path}], val_fraction=0.1, seed=1)[1]) != val


def test_no_copy_or_piece_of_a_held_out_row_is_trained_on(write, load_both, shown):
    long_texts = [{"text": letter * 30} for letter in "abcdefghij"] * 2
    mix = [
        {"path": write(long_texts, "a.jsonl"), "packed": True, "weight": 9},
        {"path": write([{"text": letter * 3} for letter in "klmnopqrst"], "b.jsonl")},
    ]
    train, val = load_both(mix, val_fraction=0.2, max_seq_len=16)
    trained, held_out = ({text[0] for text in shown(side)} for side in (train, val))
    assert (len(trained), len(held_out)) == (16, 4)
    assert not trained & held_out


def test_val_fraction_that_cannot_work(write, load_both):
    one_row = [{"path": write(texts("a", 1))}]
    with pytest.raises(InputError, match="holds out all"):
        load_both([{"path": write(texts("a", 3), "three.jsonl")}], val_fraction=0.9)
    with pytest.raises(InputError, match="both set"):
        load_both(one_row, one_row, val_fraction=0.1)


def test_the_fingerprint_follows_the_tokens_and_nothing_else(write, load):
    rows = [pair("Q", "Answer"), pair("R", "B")]
    fingerprint = load(write(rows)).fingerprint
    assert load(write("question;answer\nQ;Answer\nR;B\n", "elsewhere.csv")).fingerprint == fingerprint
    assert load(write(rows[::-1])).fingerprint != fingerprint
    assert load(write(rows), train_on_input=True).fingerprint != fingerprint

    cut = load(write(rows), max_seq_len=PROMPT + 3).fingerprint
    assert cut != fingerprint
    assert load(write([pair("Q", "Ansxxx"), rows[1]]), max_seq_len=PROMPT + 3).fingerprint == cut


def test_the_description(write, load_both, tokenizer):
    rows = [pair("Q", "x" * length) for length in (*range(1, 30), 1, 1, 200)] + [pair("Q" * 200, "A")]
    validation = [pair("Q", "xx"), pair("Q", "new"), pair("R", "xx")]
    train, val = load_both(
        [{"path": write(rows)}], [{"path": write(validation, "val.jsonl")}], max_seq_len=100
    )
    description = json.loads(json.dumps(describe_data(train, val, tokenizer)))

    counts = {"rows": 32, "dropped": 1, "truncated": 1, "duplicates": 2, "longest": 100}
    assert counts.items() <= description.items()
    assert description["tokens"] == sum(len(ids) for ids, _ in examples(train))
    assert description["target_tokens"] == sum(
        label >= 0 for _, labels in examples(train) for label in labels
    )
    assert {"rows": 1, "overlap": 0, "overlap_left_out": 2}.items() <= description["validation"].items()
    assert [(tuple(row["ids"]), tuple(row["labels"])) for row in description["examples"]] == examples(train)[
        :20
    ]
    segments = description["examples"][1]["documents"][0]["segments"]
    assert segments[1:] == [{"text": "xx<|im_end|>", "target": True}, {"text": "\n", "target": False}]
    lengths = [len(ids) for ids, _ in examples(train)]
    assert sum(each["count"] for each in description["lengths"]) == 32
    for each in description["lengths"]:
        assert each["count"] == sum(each["from"] <= length <= each["to"] for length in lengths)
