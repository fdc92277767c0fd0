import json
import shutil

import pytest
import torch
import torch.nn.functional as F
import transformers

import ft_models
from ft_models.ops.attention import Documents, attend, attend_anywhere

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
VARIANTS = {
    "tied": {},
    "untied": {"tie_word_embeddings": False},
    "no grouping": {"num_key_value_heads": 4},
    "own head_dim": {"head_dim": 24},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "llama3 rope": {"rope_parameters": LLAMA3_ROPE},
    "linear rope": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1000.0, "factor": 4.0}},
    "dynamic rope": {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1000.0, "factor": 4.0}},
}


def tokens(count):
    return torch.randint(256, (count,), generator=torch.Generator().manual_seed(count))


@pytest.mark.parametrize("changes", VARIANTS.values(), ids=VARIANTS)
def test_logits_and_gradients_equal_transformers_for_each_document(tiny_model, changes):
    folder, lengths = tiny_model(**changes), [70, 1, 9]
    ids, targets = tokens(80), tokens(81)[1:]
    ours, theirs = ft_models.load_model(folder), transformers.LlamaForCausalLM.from_pretrained(folder)

    logits = ours(ids, lengths)
    expected = torch.cat([theirs(document[None]).logits[0] for document in ids.split(lengths)])
    for result in (logits, expected):
        F.cross_entropy(result, targets).backward()

    torch.testing.assert_close(logits, expected, atol=2e-5, rtol=1e-4)
    gradients = [{name: p.grad for name, p in model.named_parameters()} for model in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=1e-4)


def test_both_spellings_of_rope_settings_agree(tiny_model, tmp_path):
    folder = tiny_model(rope_parameters=LLAMA3_ROPE)
    settings = json.loads((folder / "config.json").read_text())
    scaling = settings.pop("rope_parameters")
    settings |= {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}
    (tmp_path / "config.json").write_text(json.dumps(settings))

    assert ft_models.read_config(tmp_path) == ft_models.read_config(folder)
    assert ft_models.read_config(tmp_path).rope.factor == 32


def test_late_positions_stay_accurate_in_bf16(tiny_model):
    folder, ids = tiny_model("bfloat16"), tokens(1200)
    with torch.no_grad():
        narrow = ft_models.load_model(folder)(ids)
        error = (narrow - ft_models.load_model(folder, dtype=torch.float32)(ids)).abs()

    assert narrow.dtype == torch.bfloat16
    assert error[1000:].mean() < 1.5 * error[50:250].mean()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 4}}, "low_freq_factor"),
        ({"quantization_config": {"bits": 4}}, "already quantised"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"num_key_value_heads": 3}, "must divide"),
        ({"num_hidden_layers": 3}, "model.layers.2.* is missing"),
        ({"num_hidden_layers": 1}, "is not part of the model"),
        ({"intermediate_size": 96}, r"should be \(96, 64\)"),
        ({"tie_word_embeddings": False}, "lm_head.weight is missing"),
    ],
)
def test_a_config_that_would_compute_something_else_is_refused(tiny_model, tmp_path, changes, cause):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | changes)
    )

    with pytest.raises(ft_models.ModelError, match=cause):
        ft_models.load_model(folder)


def attention_case(device="cpu", dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    streams = [torch.randn(45, heads, 16, generator=generator) for heads in (4, 2, 2)]
    return [x.to(device, dtype).requires_grad_() for x in streams], Documents.of(
        [30, 1, 14], torch.device(device)
    )


def with_gradients(output, inputs):
    return [x.float().cpu() for x in (output, *torch.autograd.grad(output.float().sin().sum(), inputs))]


@pytest.mark.parametrize("traced", [False, True])
def test_the_portable_attention_equals_the_cpu_operator(traced):
    inputs, documents = attention_case()
    portable = torch.compile(attend_anywhere, backend="eager", fullgraph=True) if traced else attend_anywhere

    torch.testing.assert_close(
        with_gradients(portable(*inputs, documents.offsets, documents.positions), inputs),
        with_gradients(attend(*inputs, documents), inputs),
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 6e-2), (torch.float32, 1e-4)])
@pytest.mark.parametrize("options", [{}, {"window": 7, "scale": 0.4}, {"window": 7, "softcap": 2.0}])
def test_cuda_attention_equals_the_cpu(dtype, tolerance, options):
    results = []
    for inputs, documents in (attention_case(), attention_case("cuda", dtype)):
        results.append(with_gradients(attend(*inputs, documents, **options), inputs))
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(("lengths", "saved"), [([30, 20, 12], 2 * 9), ([9, 30], 8), ([30, 1], 0)])
def test_an_opening_that_all_documents_share_is_computed_once(tiny_model, lengths, saved):
    model, computed = ft_models.load_model(tiny_model()), []
    documents = [torch.cat([tokens(9), torch.arange(length) + length])[:length] for length in lengths]
    model.model.norm.register_forward_pre_hook(lambda _, inputs: computed.append(len(inputs[0])))
    together, alone = model(torch.cat(documents), lengths), torch.cat([model(each) for each in documents])

    assert computed[0] == sum(lengths) - saved
    results = [with_gradients(logits / 10, list(model.parameters())) for logits in (together, alone)]
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-4)
