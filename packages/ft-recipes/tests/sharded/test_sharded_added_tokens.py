"""Added tokens on two processes give the single-device result."""

import pytest

# One token leaves the second process no trained row, and seven make the tables grow.
ONE, SEVEN = ["ab"], ["ab", "ba", "cd", "dc", "ef", "fe", "gh"]
CASES = [("lora", True, ONE), ("lora", False, SEVEN), ("full", True, SEVEN), ("full", False, ONE)]


@pytest.mark.slow
def test_two_processes_equal_one(base_settings, tiny_model, train, run_sharded, finished, tmp_path):
    validation = base_settings[1].replace("dataset.", "dataset_val.")
    keys = [
        [
            f"model={tiny_model(tie_word_embeddings=tied)}",
            f"added_tokens={tokens}",
            validation,
            "val_split=row",
            "epochs=2",
        ]
        for _, tied, tokens in CASES
    ]
    runs = [
        (f"{method}-distributed", [*base_settings, *keys[index], f"output_dir={tmp_path / str(index)}"])
        for index, (method, _, _) in enumerate(CASES)
    ]
    run_sharded(runs, tmp_path)

    for index, (method, _, _) in enumerate(CASES):
        single = train(*keys[index], "batch_size=6", recipe=f"{method}-single")
        finished(tmp_path / str(index)).assert_same_training(single)
