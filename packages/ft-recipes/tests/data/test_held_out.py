import json

import pytest

import ft_recipes
from ft_recipes.build.inputs import read_inputs
from ft_recipes.errors import InputError
from ft_recipes.settings.files import as_yaml

MAPPED = "dataset.column_map={input: text, output: verdict}"
REVIEWS = [{"text": "Crisp crust", "verdict": "good"}]
PLAIN = [{"input": "Soggy", "output": "bad"}]


@pytest.fixture
def held_out(tiny_model, tmp_path):
    """The prompt and the targets of the first held-out row, which a stored config must give too."""

    def save(name, rows):
        if isinstance(rows, bytes):
            path = tmp_path / f"{name}.csv"
            path.write_bytes(rows)
        else:
            path = tmp_path / f"{name}.jsonl"
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    def first(config):
        inputs = read_inputs(config)
        ids, labels, *_ = inputs.val[0][0]
        return inputs.tokenizer.decode(ids.tolist()), inputs.tokenizer.decode(ids[labels >= 0].tolist())

    def read(training, validation, *keys):
        if isinstance(training, tuple):
            data = f"dataset={json.dumps([{'path': str(save(n, rows))} for n, rows in enumerate(training)])}"
        else:
            data = f"dataset.path={save('train', training)}"
        keys = [f"model={tiny_model()}", data, f"dataset_val.path={save('val', validation)}", *keys]
        keys.append("val_split=row")
        config = ft_recipes.load_config("lora-single", None, keys)
        (tmp_path / "stored.yaml").write_text(as_yaml(config))
        found = first(config)
        assert first(ft_recipes.load_config("lora-single", tmp_path / "stored.yaml")) == found
        return found

    return read


def test_the_training_columns_are_used_where_the_rows_have_them(held_out):
    assert held_out(REVIEWS, [{"text": "Burnt", "verdict": "poor"}], MAPPED)[1] == "poor<|im_end|>"
    assert held_out(REVIEWS, PLAIN, MAPPED)[1] == "bad<|im_end|>"
    reverse = "dataset_val.column_map={input: verdict, output: text}"
    assert held_out(REVIEWS, REVIEWS, MAPPED, reverse)[1] == "Crisp crust<|im_end|>"


@pytest.mark.parametrize(
    ("keys", "start"),
    [
        ([], "system\nJudge."),
        (["dataset_val.system_prompt=Rate."], "system\nRate."),
        (["dataset_val.system_prompt=none"], "user\nSoggy"),
    ],
)
def test_the_system_prompt_is_trainings_unless_set(held_out, keys, start):
    text, _ = held_out(REVIEWS, PLAIN, MAPPED, "dataset.system_prompt=Judge.", *keys)
    assert text.startswith(f"<|im_start|>{start}")


def test_plain_text_gets_no_system_prompt(held_out):
    assert "Judge" not in held_out(PLAIN, [{"text": "Some prose"}], "dataset.system_prompt=Judge.")[0]


def test_the_targets_are_trainings_unless_set(held_out):
    assert "Soggy" in held_out(PLAIN, PLAIN, "dataset.train_on_input=true")[1]
    own = "dataset_val.train_on_input=false"
    assert "Soggy" not in held_out(PLAIN, PLAIN, "dataset.train_on_input=true", own)[1]


def test_ignored_columns_stay_ignored_and_need_not_be_there(held_out, caplog):
    rows = [PLAIN[0] | {"system": "Secret"}]
    assert "Secret" not in held_out(rows, rows, "dataset.ignore_columns=system")[0]
    held_out(rows, PLAIN, "dataset.ignore_columns=system")
    assert "ignore_columns" not in caplog.text


@pytest.mark.parametrize(("encoding", "delimiter"), [("utf-8", ","), ("utf-8", "~"), ("cp1250", "~")])
def test_encoding_and_delimiter_are_taken_only_by_a_file_that_needs_them(held_out, encoding, delimiter):
    table = "input~output\nReady?~hűtő\n"
    keys = "dataset.encoding=cp1250", "dataset.delimiter=~"
    found = held_out(table.encode("cp1250"), table.replace("~", delimiter).encode(encoding), *keys)
    assert found[1] == "hűtő<|im_end|>"


def test_in_a_mix_the_entry_with_the_same_columns_counts(held_out):
    keys = MAPPED.replace(".", ".0.", 1), "dataset.0.system_prompt=Judge.", "dataset.1.system_prompt=Rate."
    assert "Judge." in held_out((REVIEWS, PLAIN), REVIEWS, *keys)[0]
    assert "Rate." in held_out((REVIEWS, PLAIN), PLAIN, *keys)[0]


def test_a_mix_that_leaves_the_choice_open_is_not_guessed_at(held_out, caplog):
    assert "Judge." not in held_out((PLAIN, PLAIN), PLAIN, "dataset.0.system_prompt=Judge.")[0]
    assert "the training entries differ" in caplog.text
    maps = MAPPED.replace(".", ".0.", 1), "dataset.1.column_map={input: verdict, output: text}"
    with pytest.raises(InputError, match="column_map of its own"):
        held_out((REVIEWS, REVIEWS), REVIEWS, *maps)
