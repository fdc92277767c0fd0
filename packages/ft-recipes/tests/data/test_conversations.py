"""What conversations are trained as under templates that think, rewrite history or take arguments."""

import logging
from itertools import groupby

import pytest
from transformers import AutoTokenizer

from ft_models import ModelError
from ft_models.text import load_tokenizer
from ft_recipes import InputError
from ft_recipes.data import DatasetConfig, describe_data, load_data

FERRY = {"type": "function", "function": {"name": "ferry", "description": "Next ferry", "parameters": {}}}
CALL = {"id": "abcdefghi", "function": {"name": "ferry", "arguments": {"to": "Mull"}}}


def chat(*turns, **columns):
    """Turns alternate from the user's, unless one names its role."""
    turns = [turn if isinstance(turn, dict) else {"content": turn} for turn in turns]
    return {"messages": [{"role": ("user", "assistant")[i % 2]} | t for i, t in enumerate(turns)], **columns}


def thought(content, reasoning, key="reasoning_content"):
    return {"content": content, key: reasoning}


class Trained:
    def __init__(self, tokenizer, data, val):
        self.tokenizer, self.data, self.val = tokenizer.with_defaults(data.template_defaults), data, val
        self.examples = [example for row in data for example in row]
        self.prompts, self.targets = [], []
        for ids, labels, *_ in self.examples:
            start = 0
            for is_target, run in groupby((labels >= 0).tolist()):
                end = start + len(list(run))
                if is_target:
                    self.prompts.append(ids[:start].tolist())
                    self.targets.append(tokenizer.decode(ids[start:end].tolist()))
                start = end

    def prompt_text(self, index=0):
        return self.tokenizer.decode(self.prompts[index])


@pytest.fixture
def trained(template_tokenizer, write):
    def read(template, *rows, tokenizer=(), dataset=(), val=(), **options):
        tokenizer = load_tokenizer(template_tokenizer(template), **dict(tokenizer))
        config = DatasetConfig(path=str(write(list(rows))), **dict(dataset))
        held_out = [DatasetConfig(path=str(write(list(val), "val.jsonl")))] if val else []
        options = {"max_seq_len": 4096, "val_fraction": None, "seed": 0} | options
        return Trained(tokenizer, *load_data([config], held_out, tokenizer=tokenizer, **options))

    return read


@pytest.mark.parametrize(
    ("template", "prompt_end", "target"),
    [
        ("deepseek_r1_distill", "<think>\n", "\n</think>\n\nSouth.<｜end▁of▁sentence｜>"),
        ("qwen3_thinking_2507", "<think>\n", "\n</think>\n\nSouth.<|im_end|>"),
        ("olmo3_think", "<think>", "</think>South.<|endoftext|>"),
        ("gemma4_v10", "<|channel>thought\n<channel|>", "South.<turn|>"),
        ("qwen3_5_think", "<think>\n\n</think>\n\n", "South.<|im_end|>"),
        ("glm4_7", "<|assistant|></think>", "South.<|user|>"),
    ],
)
def test_a_plain_answer_follows_the_prompt_of_the_saved_template(
    template, prompt_end, target, trained, tmp_path
):
    row = chat("Which way?", "South.")
    run = trained(template, row)
    run.tokenizer.save(tmp_path / "saved")
    asked = row["messages"][:1]

    assert run.targets == [target]
    assert run.prompt_text().endswith(prompt_end)
    assert run.prompts[0] == load_tokenizer(tmp_path / "saved").encode_prompt(asked)
    theirs = AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert run.prompts[0] == theirs.apply_chat_template(asked, add_generation_prompt=True).input_ids


@pytest.mark.parametrize(
    ("template", "around"),
    [("qwen3_5_nothink", "{}<|im_end|>"), ("gptoss", "<|channel|>final<|message|>{}<|return|>")],
)
def test_an_earlier_answer_opens_and_ends_as_when_it_was_generated(template, around, trained):
    row = chat("Which way?", "South.", "Then?", "West.")
    run = trained(template, row)

    assert run.targets == [around.format("South."), around.format("West.")]
    assert run.prompts == [run.tokenizer.encode_prompt(row["messages"][:end]) for end in (1, 3)]
    assert (len(run.data), len(run.examples)) == (1, 2)
    assert len(describe_data(run.data, None, run.tokenizer)["examples"]) == 2


def test_each_turn_is_trained_once_with_its_reasoning(trained):
    run = trained("qwen3", chat("9 + 4?", thought("13", "Add."), "Twice?", thought("26", "Double.")))

    assert run.targets == [
        "<think>\nAdd.\n</think>\n\n13<|im_end|>",
        "<think>\nDouble.\n</think>\n\n26<|im_end|>",
    ]
    assert "Add." not in run.prompt_text(1)


def test_with_train_on_input_each_question_is_trained_once_too(trained):
    row = chat("First?", "One.", "Second?", {"content": "Wrong.", "weight": 0}, "Third?", "Three.")
    targets = "".join(trained("qwen3", row, dataset={"train_on_input": True}).targets)

    assert [targets.count(word) for word in ("First", "One", "Second", "Wrong", "Third", "Three")] == [
        1,
        1,
        1,
        0,
        1,
        1,
    ]


@pytest.mark.parametrize(
    ("template", "target"),
    [
        ("qwen3", "<think>\nAdd.\n</think>\n\n13<|im_end|>"),
        ("qwen3_8", "Add.\n</think>\n\n13<|im_end|>"),
        ("deepseek_r1_distill", "Add.\n</think>\n\n13<｜end▁of▁sentence｜>"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Add.<|end|><|start|>assistant<|channel|>final<|message|>13<|return|>",
        ),
    ],
)
def test_reasoning_is_a_target_in_any_form(template, target, trained, caplog):
    answers = [thought("13", "Add.", key) for key in ("reasoning_content", "reasoning", "thinking")]
    answers += ["<think>\nAdd.\n</think>\n\n13", "Add.\n</think>\n\n13", "<think>Add.</think>13"]
    answers += [thought("13", "<think>\nAdd.\n</think>"), thought("13", "Add.</think>")]
    rows = [chat("9 + 4?", answer) for answer in answers]
    rows.append({"question": "9 + 4?", "reasoning": "Add.", "answer": "13"})

    assert trained(template, *rows).targets == [target] * len(rows)
    assert not caplog.messages


def test_a_template_without_reasoning_is_taught_the_usual_tags(trained, caplog):
    run = trained("llama3", chat("9 + 4?", thought("13", "Add.")))
    assert run.targets == ["<think>\nAdd.\n</think>\n\n13<|eot_id|>"]
    assert "no place for reasoning" in caplog.text


@pytest.mark.parametrize(
    ("answer", "columns", "cause"),
    [
        ("<think>\nAdd and", {}, "never closes it"),
        ("It writes `</think>` first.", {}, "in the middle of its text"),
        (thought("13", "Add.</think>Done."), {}, "would end it early"),
        (thought("<think>Sum.</think>13", "Add."), {}, "one reasoning inline and another"),
        (
            thought("13", "Add."),
            {"chat_template_kwargs": {"enable_thinking": False}},
            "switches thinking off",
        ),
    ],
)
def test_reasoning_that_could_not_be_generated_is_refused(answer, columns, cause, trained):
    with pytest.raises(InputError, match=cause):
        trained("qwen3", chat("9 + 4?", answer, **columns))


def test_an_answer_that_the_template_would_cut_at_a_tag_is_refused(trained):
    with pytest.raises(InputError, match="what an answer says before </think>"):
        trained("deepseek_r1_distill", chat("How?", thought("Write </think> there.", "A tag.")))


@pytest.mark.parametrize(
    ("template", "reasoning_rows", "defaults"),
    [
        ("qwen3", 0, {"enable_thinking": False}),
        ("qwen3", 1, {"enable_thinking": False}),
        ("qwen3", 2, {}),
        ("qwen3_5_nothink", 3, {"enable_thinking": True}),
        ("deepseekv3_v5", 3, {"thinking": True}),
        ("mistral_medium_3_5", 3, {"reasoning_effort": "high"}),
        ("gptoss", 0, {}),
    ],
)
def test_the_result_is_prompted_as_most_rows_were(template, reasoning_rows, defaults, trained):
    rows = [chat("9 + 4?", thought("13", "Add.") if index < reasoning_rows else "13") for index in range(3)]
    run = trained(template, *rows)

    assert run.tokenizer.template_kwargs == defaults
    assert run.prompts.count(run.tokenizer.encode_prompt(rows[0]["messages"][:1])) >= 2


def test_a_last_call_ends_with_the_token_of_its_result(trained):
    (target,) = trained(
        "glm4moe", chat("When?", {"content": None, "tool_calls": [CALL]}, tools=[FERRY])
    ).targets
    assert target.endswith("</tool_call><|observation|>")


def test_words_beside_a_call_are_trained(trained):
    turns = [
        "When?",
        {"content": "One moment.", "tool_calls": [CALL]},
        {"role": "tool", "content": "09:40"},
        "Soon.",
    ]
    first, second = trained("gemma4_v5", chat(*turns, tools=[FERRY])).targets
    assert "Mull" in first and first.endswith("One moment.<|tool_response>")
    assert second == "Soon.<turn|>"


def test_a_rows_kwargs_win_over_the_configs(trained):
    rows = [chat("Hi", "Ho", chat_template_kwargs={"reasoning_effort": "low"}), chat("Hi", "Ho")]
    run = trained("gptoss", *rows, tokenizer={"chat_template_kwargs": {"reasoning_effort": "high"}})

    assert "Reasoning: low" in run.prompt_text(0)
    assert "Reasoning: high" in run.prompt_text(1)


def test_kwargs_that_all_rows_have_reach_validation_and_the_result(trained):
    run = trained(
        "gptoss", chat("Hi", "Ho", chat_template_kwargs={"reasoning_effort": "low"}), val=[chat("A", "B")]
    )

    assert "Reasoning: low" in run.tokenizer.decode(run.val[0][0].ids.tolist())
    assert run.tokenizer.encode_prompt(chat("Hi")["messages"]) == run.prompts[0]


def test_thinking_that_is_asked_for_gives_a_plain_row_an_empty_thought(trained):
    run = trained(
        "qwen3_5_think", chat("Hi", "Ho"), tokenizer={"chat_template_kwargs": {"enable_thinking": True}}
    )
    assert run.targets == ["\n</think>\n\nHo<|im_end|>"]


def test_a_kwarg_that_the_template_never_reads_is_refused_or_named(trained, caplog):
    with pytest.raises(ModelError, match=r"'enable_thinkng'.*never reads.*enable_thinking"):
        trained("qwen3", chat("Hi", "Ho"), tokenizer={"chat_template_kwargs": {"enable_thinkng": False}})
    with pytest.raises(InputError, match=r"does not write documents.*ignore_columns: \['documents'"):
        trained("qwen3", chat("Hi", "Ho", documents=[{"text": "A timetable"}]))
    trained("qwen3", chat("Hi", "Ho", chat_template_kwargs={"mood": "calm"}))
    assert "does not use the row's 'mood'" in caplog.text


def test_documents_reach_the_template_and_not_the_result(trained, tmp_path):
    source = "{% for d in documents or [] %}{{ d.text }}{% endfor %}"
    source += "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    (tmp_path / "t.jinja").write_text(source)
    row = chat("When?", "At nine.", documents=[{"text": "A timetable"}])
    run = trained("qwen3", row, tokenizer={"chat_template": tmp_path / "t.jinja"})

    assert run.prompt_text().startswith("A timetable")
    assert not run.tokenizer.template_kwargs


def test_a_key_of_a_turn_reaches_the_template_or_is_named(trained, caplog):
    row = chat(
        {"content": "When?", "name": "Ann"}, {"content": "Wait.", "function_calls": "ferry(to='Mull')"}
    )
    (target,) = trained("olmo3_instruct", row).targets

    assert "<function_calls>ferry(to='Mull')</function_calls>" in target
    assert ["'name'" in message for message in caplog.messages] == [True]


def test_an_answers_line_ends_do_not_merge_with_the_prompt(trained):
    row = chat("Code?", "\n\ny = 2", "More?", "z = 3")
    run = trained("smollm2", row)

    assert run.prompts == [run.tokenizer.encode_prompt(row["messages"][:end]) for end in (1, 3)]
    assert run.targets == ["\n\ny = 2<|im_end|>", "z = 3<|im_end|>"]


def test_a_greeting_that_no_prompt_can_ask_for_is_context(trained, caplog):
    turns = [{"role": "assistant", "content": "Welcome."}, {"role": "user", "content": "Hi"}]
    run = trained("qwen3_5_nothink", chat(*turns, {"role": "assistant", "content": "Ho"}))
    assert run.targets == ["Ho<|im_end|>"]
    assert "only context" in caplog.text


FORMATTED = [
    ("<|fim_prefix|>a = <|fim_suffix|>\n<|fim_middle|>", "1", "1<|im_end|>"),
    ("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n", "Ho<|im_end|>\n", "Ho<|im_end|>"),
    ("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nI say", " ho", " ho<|im_end|>"),
    ("<fim_prefix>a = <fim_suffix><fim_middle>", "1", "1<|im_end|>"),
    ("<s>[INST] Hi [/INST]", " Ho", " Ho<|im_end|>"),
]


@pytest.mark.parametrize(("prompt", "completion", "target"), FORMATTED)
def test_formatted_text_is_refused_until_there_is_no_template(
    prompt, completion, target, trained, tmp_path, caplog
):
    row = {"prompt": prompt, "completion": completion}
    with pytest.raises(InputError, match="set chat_template=none"):
        trained("smollm2", row)
    run = trained("smollm2", row, tokenizer={"chat_template": "none"})
    run.tokenizer.save(tmp_path / "saved")

    assert (run.prompt_text(), run.targets) == (prompt, [target])
    assert load_tokenizer(tmp_path / "saved").encode_prompt(chat(prompt)["messages"]) == run.prompts[0]
    assert not caplog.messages


@pytest.mark.parametrize(
    "prompt", ["<s>£40</s>", "<|im_end|> and <|im_start|> mean what?", "Explain [INST] and [/INST]"]
)
def test_a_question_about_tokens_is_not_taken_for_formatted_text(prompt, trained):
    assert trained("smollm2", chat(prompt, "Markup.")).targets == ["Markup.<|im_end|>"]


def test_the_examples_of_a_conversation_are_one_row_to_hold_out_and_to_cut(trained, caplog):
    rows = [chat(f"Ask {number}", "One.", "Again", "Two." * 20) for number in range(8)]
    run = trained("qwen3", *rows, val_fraction=0.25)
    assert ([len(row) for row in run.data], [len(row) for row in run.val]) == ([2] * 6, [2] * 2)

    with caplog.at_level(logging.WARNING):
        cut = trained("qwen3", *rows, max_seq_len=45).data
    assert ([len(row) for row in cut], cut.truncated, cut.dropped) == ([1] * 8, 8, 0)


def test_questions_are_the_held_out_rows_last_answers_after_the_real_prompt(trained):
    rows = [chat(f"Ask {number}", "One.", "Again", "Two.") for number in range(8)]
    held_out = trained("qwen3_5_think", *rows, val_fraction=0.25).val
    run = trained("qwen3_5_think", *rows, val_fraction=0.25, questions=True)

    for (question,), row in zip(run.val, held_out, strict=True):
        text = run.tokenizer.decode(question.ids.tolist())
        assert text.partition("<|im_end|>")[0] in run.tokenizer.decode(row[0].ids.tolist())
        assert (
            run.tokenizer.decode(question.labels[question.labels >= 0].tolist())
            == "\n</think>\n\nTwo.<|im_end|>"
        )


def test_both_sides_of_a_pair_have_one_prompt(trained):
    row = {"prompt": "9 + 4?", "chosen": "<think>Add.</think>13", "rejected": "12"}
    run = trained("qwen3_5_nothink", row, pairs=True)

    assert run.prompts[0] == run.prompts[1]
    assert run.targets == ["Add.\n</think>\n\n13<|im_end|>", "\n</think>\n\n12<|im_end|>"]


def test_a_tag_that_the_model_does_not_use_is_text_in_a_sentence(trained):
    (target,) = trained("gptoss", chat("How?", "Cut all before </think> off.")).targets
    assert target == "<|channel|>final<|message|>Cut all before </think> off.<|return|>"


@pytest.mark.parametrize(
    ("columns", "thinks"),
    [
        ({"enable_thinking": "TRUE"}, True),
        ({"chat_template_kwargs": {"enable_thinking": "false"}}, False),
        ({"chat_template_kwargs": {"enable_thinking": None}}, False),
    ],
)
def test_the_switch_as_rows_give_it(columns, thinks, trained):
    assert trained("qwen3_5_think", chat("Hi", "Ho", **columns)).prompt_text().endswith("<think>\n") == thinks


def test_a_switch_that_is_a_text_in_the_config_is_refused(trained):
    with pytest.raises(InputError, match="Write true or false"):
        trained("qwen3", chat("Hi", "Ho"), tokenizer={"chat_template_kwargs": {"enable_thinking": "no"}})


def test_a_users_reasoning_is_named(trained, caplog):
    trained("qwen3", chat(thought("Hi", "Be polite."), "Ho"))
    assert "does not use the key 'reasoning_content'" in caplog.text


def test_the_choice_of_thinking_follows_the_weights_of_a_mix(template_tokenizer, write):
    plain, reasoned = (
        write([chat("Hi", "Ho")] * 3, "a.jsonl"),
        write([chat("Hi", thought("Ho", "Greet."))], "b.jsonl"),
    )
    mix = [DatasetConfig(path=str(plain), weight=1), DatasetConfig(path=str(reasoned), weight=4)]
    tokenizer = load_tokenizer(template_tokenizer("qwen3_5_nothink"))
    data, _ = load_data(mix, [], tokenizer=tokenizer, max_seq_len=99, val_fraction=None, seed=0)
    assert data.template_defaults == {"enable_thinking": True}


def test_a_column_that_may_hold_reasoning_is_named(trained):
    with pytest.raises(InputError, match=r"column_map: {reasoning: 'teacher_reasoning'}"):
        trained("qwen3", {"question": "9 + 4?", "teacher_reasoning": "Add them.", "answer": "13"})


def test_a_second_call_that_the_template_drops_is_named_as_the_cause(trained):
    answer = {"content": "", "thinking": "Ask twice.", "tool_calls": [CALL, CALL]}
    with pytest.raises(InputError, match="leaves out the tool call in message 2"):
        trained("gptoss", chat("When?", answer, tools=[FERRY]))
