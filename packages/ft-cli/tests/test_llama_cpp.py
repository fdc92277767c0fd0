"""Exported GGUF files in llama.cpp itself, whose programs must be on PATH (conda-forge's llama.cpp has them)."""

import json
import shutil
import subprocess

import pytest
from click.testing import CliRunner

import ft_models
from ft_cli.main import main

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("llama-completion"), reason="llama.cpp is not on PATH"),
]

TEXTS = [
    "Hello, world! It's 12345.678 o'clock; I'LL wait.",
    "List:\n\n1. a\n\t2.  b   \n",
    "def f(x):\n    return x**2  # naïve 🦙 日本語 Größe",
]
CHAT = [
    {"role": "user", "content": TEXTS[0]},
    {"role": "assistant", "content": "Yes."},
    {"role": "user", "content": TEXTS[2]},
]
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def ft(*arguments):
    done = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == 0, done.stderr
    return done.stdout


def llama_cpp(program, file, prompt, *options):
    # Not -f, which drops a final line end.
    command = [f"llama-{program}", "-m", file, "-p", prompt, "--no-escape", *options]
    done = subprocess.run(list(map(str, command)), capture_output=True, stdin=subprocess.DEVNULL, timeout=120)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout.decode(errors="replace")


def their_ids(file, text, *options):
    return json.loads(llama_cpp("tokenize", file, text, "--ids", *options))


def their_text(file, prompt, tokens):
    options = (
        "-no-cnv --no-display-prompt --no-warmup --temp 0 -t 1 -c 256 -ctk f32 -ctv f32 -fa off --offline"
    )
    return llama_cpp("completion", file, prompt, "-n", tokens, *options.split()).partition(" [end of text]")[
        0
    ]


def assert_same_ids(file, tokenizer):
    start = list(tokenizer.render_text("a").first_ids)
    for text in TEXTS:
        assert their_ids(file, text) == start + tokenizer.encode(text)
    assert their_ids(file, tokenizer.render_prompt(CHAT), "--no-bos") == tokenizer.encode_prompt(CHAT)


def assert_same_text(file, result, tokenizer, question, tokens):
    ours = json.loads(ft("generate", result, question, "--max-new-tokens", tokens, "--json"))
    prompt = tokenizer.render_prompt([{"role": "user", "content": question}])
    prompt = prompt.removeprefix(tokenizer.decode(tokenizer.render_text("a").first_ids))
    assert len(ours["ids"]) > 5
    assert their_text(file, prompt, tokens).strip() == ours["text"].strip()
    return ours


def test_a_tuned_smollm2(train, smollm, tmp_path):
    run = train(f"model={smollm}", "max_steps=1", "optimizer.lr=1e-3", "compute_dtype=fp32").folder
    tokenizer, file = ft_models.load_tokenizer(run / "adapter"), tmp_path / "f16.gguf"
    ft("export", run, "--format", "gguf", "--output", file)
    assert_same_ids(file, tokenizer)
    question = "What is the capital of France?"
    assert not assert_same_text(file, run, tokenizer, question, 40)["cut"]
    prompt = tokenizer.render_prompt([{"role": "user", "content": question}])
    for quantize in ("q8_0", "q4_0"):
        ft(
            "export",
            run,
            "--format",
            "gguf",
            "--output",
            tmp_path / f"{quantize}.gguf",
            "--quantize",
            quantize,
        )
        assert "Paris" in their_text(tmp_path / f"{quantize}.gguf", prompt, 16)


@pytest.mark.parametrize(
    ("model_type", "changes", "vocabulary"),
    [
        ("llama", {"rope_parameters": LLAMA3_ROPE, "vocab_size": 128256}, "llama3"),
        ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}}, "smollm"),
        ("llama", {"attention_bias": True, "mlp_bias": True}, "smollm"),
        ("mistral", {"sliding_window": 256, "vocab_size": 32000}, "llama2"),
        ("qwen2", {"use_sliding_window": False}, "qwen"),
        ("qwen3", {}, "qwen"),
    ],
)
def test_toys_of_each_family(
    train, family_model, smollm, shared_data, tmp_path, model_type, changes, vocabulary
):
    settings = {"vocab_size": 49200, "bos_token_id": None, "eos_token_id": None, "tie_word_embeddings": False}
    toy = family_model(model_type, **settings | changes)
    base = shutil.copytree(toy, tmp_path / "base", ignore=shutil.ignore_patterns("tokenizer*"))
    keys = []
    if vocabulary.startswith("llama"):
        shutil.copy(shared_data / "tokenizers" / vocabulary / "tokenizer.model", base)
        keys = ["chat_template=" + ("llama3" if vocabulary == "llama3" else "mistral")]
    else:
        shutil.copy(smollm / "tokenizer_config.json", base)
        definition = json.loads((smollm / "tokenizer.json").read_bytes())
        if vocabulary == "qwen":
            definition |= qwen_pipeline()
            keys = ["added_tokens=[<tool>]"]
        (base / "tokenizer.json").write_text(json.dumps(definition))
    run = train(f"model={base}", "max_steps=1", *keys).folder
    tokenizer, file = ft_models.load_tokenizer(run / "adapter"), tmp_path / "toy.gguf"
    ft("export", run, "--format", "gguf", "--output", file)
    assert_same_ids(file, tokenizer)
    assert_same_text(file, run, tokenizer, "Use a <tool> to count: " + "one two three " * 8 + "go", 12)


def qwen_pipeline():
    """How transformers' Qwen2Tokenizer prepares text."""
    from transformers import Qwen2Tokenizer

    definition = json.loads(Qwen2Tokenizer().backend_tokenizer.to_str())
    return {step: definition[step] for step in ("normalizer", "pre_tokenizer")}
