"""Preference rows as `[chosen, rejected]`."""

import pytest

from ft_recipes import InputError
from ft_recipes.data import IGNORE, DatasetConfig, describe_data, load_data


def say(role, content):
    return {"role": role, "content": content}


Q, GOOD, BAD = say("user", "Q"), say("assistant", "good"), say("assistant", "bad")
EARLIER = [say("user", "Hi"), say("assistant", "Ho")]
ONE_TURN = "<user\nQ>\n<assistant\n«{}>»\n"
TWO_TURNS = "<user\nHi>\n<assistant\nHo>\n" + ONE_TURN


@pytest.fixture
def load_pairs(tokenizer):
    def load_both(path, *, max_seq_len=4096, val_fraction=None, **settings):
        options = {"max_seq_len": max_seq_len, "val_fraction": val_fraction, "seed": 0, "pairs": True}
        train, val = load_data(
            [DatasetConfig(path=str(path), **settings)], [], tokenizer=tokenizer, **options
        )
        return (train, val) if val_fraction else train

    return load_both


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "Q", "chosen": "good", "rejected": "bad"}, ONE_TURN),
        ({"prompt": [Q], "chosen": [GOOD], "rejected": [BAD]}, ONE_TURN),
        ({"prompt": [*EARLIER, Q], "chosen": "good", "rejected": "bad"}, TWO_TURNS),
        ({"chosen": [*EARLIER, Q, GOOD], "rejected": [*EARLIER, Q, BAD]}, TWO_TURNS),
        ({"prompt": "Q", "chosen": [Q, GOOD], "rejected": [Q, BAD], "messages": [Q, GOOD]}, ONE_TURN),
        ({"instruction": "Q", "history": [["Hi", "Ho"]], "chosen": "good", "rejected": "bad"}, TWO_TURNS),
        (
            {
                "conversations": [{"from": "human", "value": "Q"}],
                "chosen": {"from": "gpt", "value": "good"},
                "rejected": {"from": "gpt", "value": "bad"},
            },
            ONE_TURN,
        ),
        ({"chosen": "It is good", "rejected": "It is bad"}, "It is« {}>»"),
    ],
)
def test_only_the_final_answers_are_targets(row, expected, write, load_pairs, shown):
    dataset = load_pairs(write([row]))
    assert [len(pair) for pair in dataset] == [2]
    assert shown(dataset) == [expected.format("good"), expected.format("bad")]


def test_texts_part_at_a_whole_word(write, load_pairs, shown):
    rows = [{"chosen": "It is green", "rejected": "It is grey"}, {"chosen": "天是蓝", "rejected": "天是绿"}]
    assert shown(load_pairs(write(rows))) == ["It is« green>»", "It is« grey>»", "天是«蓝>»", "天是«绿>»"]


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ({"chosen": [Q, GOOD], "rejected": [say("user", "R"), BAD]}, "'rejected': its prompt differs"),
        ({"chosen": [Q, GOOD], "rejected": [Q, GOOD, Q, BAD]}, "'rejected': its prompt differs"),
        ({"chosen": [Q, GOOD], "rejected": [Q]}, "'rejected': there is no assistant turn"),
        ({"prompt": "Q", "chosen": "good", "rejected": None}, "'rejected': it is null"),
        ({"prompt": "Q", "chosen": "good"}, "'rejected': it is missing"),
        ({"chosen": "good", "rejected": "gone"}, "there is no prompt"),
        ({"ctx": "Q", "chosen": "It is good", "rejected": "It is bad"}, "there is no prompt"),
    ],
)
def test_a_bad_side_takes_its_pair_with_it(row, complaint, write, load_pairs, shown):
    sound = {"chosen": [Q, GOOD], "rejected": [Q, BAD]}
    path = write([sound, row, sound])
    with pytest.raises(InputError, match=f"line 2.*{complaint}"):
        load_pairs(path)
    assert (
        shown(load_pairs(path, skip_bad_rows=True)) == [ONE_TURN.format("good"), ONE_TURN.format("bad")] * 2
    )


def test_sides_are_cut_alike_or_the_pair_is_dropped(write, load_pairs, shown, caplog):
    rows = [
        {"prompt": "Q", "chosen": "a" * 30, "rejected": "b"},
        {"prompt": "Q" * 30, "chosen": "a", "rejected": "b"},
        {"prompt": "Q", "chosen": "a" * 30 + "x", "rejected": "a" * 30 + "y"},
        {"prompt": "Q", "chosen": "same", "rejected": "same"},
        {"prompt": "Q", "chosen": "c", "rejected": "d"},
    ]
    dataset = load_pairs(write(rows), max_seq_len=25)
    assert shown(dataset) == ["<user\nQ>\n<assistant\n«aaaaa»", *map(ONE_TURN.format, "bcd")]
    assert (len(dataset), dataset.truncated, dataset.dropped) == (2, 1, 3)
    assert "1 of 5 rows dropped, since chosen and rejected are the same" in caplog.text
    assert "2 of 5 rows dropped, since they have no token in which the answers differ" in caplog.text


def test_holding_out_and_mixing_keep_pairs_whole(write, load_pairs, tokenizer):
    rows = [
        {"prompt": f"Q{number}", "chosen": f"a{number}", "rejected": f"b{number}"} for number in range(10)
    ]
    train, val = load_pairs(write(rows), val_fraction=0.3)
    configs = [DatasetConfig(path=str(write(rows[:n], f"{n}.jsonl")), weight=1) for n in (10, 3)]
    mixed, _ = load_data(
        configs, [], tokenizer=tokenizer, max_seq_len=99, val_fraction=None, seed=0, pairs=True
    )
    assert (len(train), len(val), len(mixed)) == (7, 3, 20)
    for pair in (*train, *val, *mixed):
        chosen, rejected = (tokenizer.decode(side.labels[side.labels != IGNORE].tolist()) for side in pair)
        assert (chosen[0], rejected[0], chosen[1:]) == ("a", "b", rejected[1:])


def test_the_cache_keeps_pairs_apart_from_their_chosen_sides(write, load, load_pairs, shown, caplog):
    path = write([{"prompt": "Q", "chosen": "good", "rejected": "bad"}])
    assert len(shown(load_pairs(path))) == 2
    assert not caplog.text
    assert shown(load(path)) == [ONE_TURN.format("good")]
    assert "a dpo recipe learns from both" in caplog.text


@pytest.mark.parametrize(
    ("row", "settings", "complaint"),
    [
        ({"input": "Q", "output": "A"}, {}, "needs a chosen and a rejected answer.*lora or full recipe"),
        ({"messages": [Q, GOOD]}, {"format": "chat"}, "needs preference pairs"),
        ({}, {"packed": True}, "packed does not apply"),
        ({}, {"train_on_input": True}, "train_on_input does not apply"),
        ({"prompt": "Q", "chosen": "A", "rejected": "A"}, {}, "the same in every row"),
    ],
)
def test_what_cannot_make_pairs_is_refused(row, settings, complaint, write, load_pairs):
    with pytest.raises(InputError, match=complaint):
        load_pairs(write([row]), **settings)


def test_public_pairs_share_their_prompts(shared_data, load_pairs, tokenizer):
    dataset = load_pairs(shared_data / "preferences.json", max_seq_len=100_000)
    assert len(dataset) + dataset.dropped == 300 > 30 * dataset.dropped
    for pair in dataset:
        chosen, rejected = (side.ids[: (side.labels != IGNORE).argmax()].tolist() for side in pair)
        assert chosen == rejected
        assert tokenizer.decode(chosen).endswith("<|im_start|>assistant\n")
    assert describe_data(dataset, None, tokenizer)["pairs"]
