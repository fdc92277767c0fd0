"""No prompt that val_fraction holds out is trained on."""

import re

import pytest

from ft_recipes.data import DatasetConfig, describe_data, load_data
from ft_recipes.errors import InputError

BOOK = " ".join(f"w{number}" for number in range(400)) + "\n"


def say(role, content):
    return {"role": role, "content": content}


def chat(*texts, system=None):
    turns = [say(("user", "assistant")[index % 2], text) for index, text in enumerate(texts)]
    return {"messages": [say("system", system)] * bool(system) + turns}


@pytest.fixture
def split(tokenizer):
    def run(*entries, **options):
        configs = [DatasetConfig(**e if isinstance(e, dict) else {"path": e}) for e in entries]
        options = {"max_seq_len": 4096, "val_fraction": 0.2, "seed": 0} | options
        return load_data(configs, [], tokenizer=tokenizer, **options)

    return run


@pytest.fixture
def asked(shown):
    return lambda dataset: set(re.findall(r"Q\d+", " ".join(shown(dataset))))


@pytest.mark.parametrize(
    ("row", "settings", "options"),
    [
        (lambda q, n: chat(q, f"A{n}"), {}, {}),
        (lambda q, n: chat(q + " " * n, f"A{n}"), {"train_on_input": True}, {}),
        (lambda q, n: chat(q, "A", system=f"S{n}"), {"packed": True}, {}),
        (lambda q, n: chat("Summarise", f"A{n}", system=q), {}, {}),
        (lambda q, n: chat(q, "A", *["More", f"B{n}"] * n), {}, {}),
        (lambda q, n: {"prompt": q, "chosen": f"A{n}", "rejected": "B"}, {}, {"pairs": True}),
    ],
    ids=["answers", "train_on_input", "system prompts", "one opening", "turns", "pairs"],
)
def test_rows_with_one_prompt_stay_together(row, settings, options, write, split, asked, tokenizer):
    path = write([row(f"Q{number}", copy) for copy in range(3) for number in range(20)])
    train, val = split({"path": path, **settings}, **options)
    assert (len(asked(train)), len(asked(val))) == (16, 4)
    assert describe_data(train, val, tokenizer)["validation"]["overlap"] == 0
    assert asked(split({"path": path, **settings}, **options, seed=1)[1]) != asked(val)


def test_a_prompt_is_held_out_of_every_entry_of_a_mix(write, split, asked, caplog):
    first = write([chat(f"Q{number}", "A") for number in range(40)], "a.jsonl")
    second = write([chat(f"Q{number}", "B") for number in range(30, 45)], "b.jsonl")
    third = write([chat("Q31", f"C{number}") for number in range(9)], "c.jsonl")
    for seed in range(5):
        train, val = split(first, {"path": second, "system_prompt": "S", "weight": 2}, third, seed=seed)
        assert len(asked(val)) >= 8
        assert not asked(train) & asked(val)
    assert "c.jsonl has too few different prompts" in caplog.text


def test_rows_that_share_no_prompt_are_split_as_by_row(write, split):
    path = write([chat(f"Q{number}", "A") for number in range(30)])
    assert split(path)[1].fingerprint == split(path, val_split="row")[1].fingerprint


def test_questions_are_those_of_the_held_out_rows(write, split, asked):
    path = write([chat(f"Q{number % 10}", "A", "More", f"B{number}") for number in range(30)])
    questions = split(path, questions=True)[1]
    assert (len(questions), asked(questions)) == (6, asked(split(path)[1]))


@pytest.mark.parametrize("prompts", [1, 3])
def test_too_few_prompts_are_refused_and_rows_can_be_split_instead(prompts, write, split, caplog):
    path = write([chat(f"Q{number % prompts}", f"A{number}") for number in range(60)])
    with pytest.raises(InputError, match=f"too few different prompts.*{prompts} in 60 rows.*val_split=row"):
        split(path, val_fraction=0.05)
    assert len(split(path, val_fraction=0.05, val_split="row")[1]) == 3
    assert "prompt is also trained on: 3 of 3" in caplog.text


@pytest.mark.parametrize(("name", "limit"), [("book.txt", 4096), ("book.txt", 50), ("book.jsonl", 50)])
def test_a_passage_of_one_long_text_is_held_out(name, limit, write, split, shown):
    path = write(BOOK if name == "book.txt" else [{"text": BOOK}], name)
    train, val = split(path, max_seq_len=limit)
    trained, passage = (
        "".join(re.findall("«(.*)»", "\n".join(shown(s)).replace("\n>", ">"))) for s in (train, val)
    )
    assert val.target_tokens == round(0.2 * len(BOOK))
    assert passage in BOOK
    assert trained == BOOK[1:-1].replace(passage, "") + ">"
    assert split(path, max_seq_len=limit, questions=True)[1].fingerprint == val.fingerprint


def test_no_prompt_of_e2e_is_on_both_sides(shared_data, split, shown):
    entry = {"path": shared_data / "e2e.csv", "column_map": {"input": "mr", "output": "ref"}}
    train, val = split(entry, val_fraction=0.05)
    trained, held_out = ({text.partition("«")[0] for text in shown(side)} for side in (train, val))
    assert not trained & held_out
    assert len(val) == pytest.approx(0.05 * (len(train) + len(val)), rel=0.1)
