import pytest
import torch
from torch import nn

import ft_memory
from ft_memory import OptimizerChoice
from ft_memory.optim import piecewise

IDS = torch.randint(256, (2, 12), generator=torch.Generator().manual_seed(0))
EAGER = ["adamw", "sgd", "adamw_8bit", "paged_adamw_8bit", "torch.optim.RMSprop", "torch.optim.Adafactor"]
COMPILED = ["torchao_adamw_8bit", "torchao_adamw_4bit", "torchao_adamw_fp8"]
NAMES = [*EAGER, *(pytest.param(name, marks=pytest.mark.slow) for name in COMPILED)]
pytestmark = pytest.mark.filterwarnings("ignore:Paged optimizers")


def matrix(dtype=torch.float32, device="cpu"):
    values = 0.05 * torch.randn(512, 64, generator=torch.Generator().manual_seed(0))
    return nn.Parameter(values.bfloat16().to(device, dtype))


def take_steps(optimizer, weight, steps):
    drift = torch.randn(weight.shape, generator=torch.Generator().manual_seed(1000))
    for step in steps:
        noise = torch.randn(weight.shape, generator=torch.Generator().manual_seed(step))
        weight.grad = None
        weight.backward((drift + noise).bfloat16().to(weight))
        optimizer.step()
    return weight.detach().float().cpu()


def trained(name, steps, dtype=torch.float32, device="cpu", **options):
    weight = matrix(dtype, device)
    return take_steps(OptimizerChoice(name, **options).build([("w", weight)]), weight, range(steps))


@pytest.mark.parametrize(
    ("name", "device"),
    [
        ("adamw", "cpu"),
        pytest.param("adamw", "cuda", marks=pytest.mark.gpu),
        pytest.param("cpu_offload_adamw", "cuda", marks=pytest.mark.gpu("torchao")),
    ],
)
def test_adamw_equals_torchs(name, device):
    options = {"lr": 1e-2, "betas": (0.8, 0.9), "eps": 1e-6, "weight_decay": 0.1}
    weight = matrix()
    expected = take_steps(torch.optim.AdamW([weight], **options), weight, range(5))

    torch.testing.assert_close(trained(name, 5, device=device, **options), expected)


@pytest.mark.parametrize("name", [name for name in NAMES if name != "torch.optim.Adafactor"])
def test_tiny_updates_move_bf16_weights_as_they_move_fp32(name):
    start = matrix().detach()
    wide, narrow = (trained(name, 60, dtype, lr=1e-5) - start for dtype in (torch.float32, torch.bfloat16))

    assert (narrow * wide).sum() / wide.square().sum() == pytest.approx(1, abs=0.05)


def test_rounding_to_nearest_would_lose_those_updates():
    start, weight = matrix().detach(), matrix(torch.bfloat16)
    nearest = take_steps(torch.optim.AdamW([weight], lr=1e-5, weight_decay=0), weight, range(60)) - start
    wide = trained("adamw", 60, lr=1e-5) - start

    assert (nearest * wide).sum() / wide.square().sum() < 0.3


def test_bf16_moments_decay_and_take_half_the_memory():
    weight = matrix(torch.bfloat16)
    optimizer = OptimizerChoice("adamw").build([("w", weight)])
    for step in range(301):
        weight.grad = torch.full_like(weight, step == 0)
        optimizer.step()
    second_moment = optimizer.state_dict()["w@0:512/inner/exp_avg_sq"]

    assert second_moment.dtype == torch.bfloat16
    assert second_moment.float().mean() == pytest.approx(0.001 * 0.999**300, rel=0.01)


def test_the_result_does_not_depend_on_how_a_weight_is_cut(monkeypatch):
    whole = trained("adamw", 4, torch.bfloat16)
    monkeypatch.setattr(piecewise, "_CPU_PIECE_ELEMENTS", 64 * 100)

    assert torch.equal(trained("adamw", 4, torch.bfloat16), whole)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", NAMES)
def test_state_survives_saving_exactly_and_keeps_its_dtypes(name, dtype):
    choice, weight = (
        OptimizerChoice(name, lr=1e-2, **({"momentum": 0.9} if name == "sgd" else {})),
        matrix(dtype),
    )
    first = choice.build([("w", weight)])
    twin = nn.Parameter(take_steps(first, weight, range(3)).to(dtype).clone())
    second = choice.build([("w", twin)])
    second.load_state_dict({key: value.clone() for key, value in first.state_dict().items()})

    torch.testing.assert_close(second.state_dict(), first.state_dict(), atol=0, rtol=0)
    assert torch.equal(take_steps(second, twin, range(3, 6)), take_steps(first, weight, range(3, 6)))


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [("adamw", 0), ("adamw_8bit", 0.05), pytest.param("torchao_adamw_8bit", 0.05, marks=pytest.mark.slow)],
)
def test_state_loads_into_pieces_that_are_cut_differently(name, tolerance, monkeypatch):
    choice, weight = OptimizerChoice(name, lr=1e-2), matrix(torch.bfloat16)
    monkeypatch.setattr(piecewise, "_CPU_PIECE_ELEMENTS", 64 * 200)
    first = choice.build([("w", weight)])
    halfway = take_steps(first, weight, range(4))
    monkeypatch.setattr(piecewise, "_CPU_PIECE_ELEMENTS", 64 * 165)
    twin = nn.Parameter(halfway.bfloat16())
    second = choice.build([("w", twin)])
    second.load_state_dict(first.state_dict())
    expected = take_steps(first, weight, [4])

    assert (take_steps(second, twin, [4]) - expected).norm() <= tolerance * (expected - halfway).norm()


@pytest.mark.parametrize(
    ("name", "elementwise"),
    [("torch.optim.Adam", True), ("torch.optim.Adafactor", False), ("torch.optim.Muon", False)],
)
def test_an_imported_optimizer_is_cut_into_pieces_only_if_that_changes_nothing(name, elementwise):
    assert OptimizerChoice(name, lr=1e-2).elementwise == elementwise


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("adamm", {}, "not an optimizer"),
        ("no_such_module.Adam", {}, "cannot be imported"),
        ("os.system", {}, "not a torch.optim.Optimizer"),
        ("sgd", {"betas": [0.9, 0.9]}, "betas is not an option of sgd"),
        ("adamw", {"betas": [2, 0.9]}, "betas must be"),
        ("sgd", {"maximize": "no"}, "maximize is not true or false"),
        ("torch.optim.LBFGS", {}, "closure"),
    ],
)
def test_wrong_choices_are_refused_without_a_model(name, options, cause):
    with pytest.raises(ValueError, match=cause):
        OptimizerChoice(name, **options)


@pytest.mark.parametrize("accumulation", [1, 2])
def test_stepping_in_backward_equals_the_ordinary_path_on_a_tied_model(hf_llama, accumulation):
    def train(in_backward):
        model, norms = hf_llama(), []
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
        for step in range(3):
            optimizer.param_groups[0]["lr"] = 1e-2 / (step + 1)
            *earlier, last = (model(ids, labels=ids).loss for ids in IDS.chunk(accumulation))
            for loss in earlier:
                loss.backward()
            if in_backward:
                with ft_memory.step_in_backward(optimizer) as squares:
                    last.backward()
                norms.append(sum(squares))
            else:
                last.backward()
                norms.append(ft_memory.squared_gradient_norm(model.parameters()))
                optimizer.step()
                optimizer.zero_grad()
        return model.state_dict(), norms

    torch.testing.assert_close(train(True), train(False))


def test_stepping_in_backward_frees_each_gradient_at_once(hf_llama):
    model, held = hf_llama(), []
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(
            lambda _: held.append(sum(p.grad is not None for p in model.parameters()))
        )
    with ft_memory.step_in_backward(OptimizerChoice().build(model.named_parameters())):
        model(IDS, labels=IDS).loss.backward()

    assert held == [1] * len(list(model.parameters()))
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("max_norm", [0.1, 1e6])
def test_clipping_equals_torchs(hf_llama, max_norm):
    ours, theirs = hf_llama(), hf_llama()
    for model in (ours, theirs):
        model(IDS, labels=IDS).loss.backward()
    norm = ft_memory.squared_gradient_norm(ours.parameters()).sqrt()
    ft_memory.clip_gradients(ours.parameters(), norm, max_norm)

    torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(theirs.parameters(), max_norm))
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (ours, theirs)))


class CountsInItsGroup(torch.optim.SGD):
    def step(self):
        group = self.param_groups[0]
        group["count"] = group.get("count", 0) + 1
        group["lr"] /= group["count"]
        super().step()


def test_numbers_that_an_optimizer_adds_to_its_group_are_restored():
    weight = matrix()
    first, second = (
        piecewise.PiecewiseOptimizer([("w", weight)], CountsInItsGroup, elementwise=False) for _ in range(2)
    )
    take_steps(first, weight, range(3))
    second.load_state_dict(first.state_dict())

    assert second.inner.param_groups[0]["count"] == 3


def test_a_parameter_that_is_not_contiguous_is_refused():
    with pytest.raises(ValueError, match="not contiguous"):
        OptimizerChoice().build([("w", nn.Parameter(torch.ones(3, 4).T))])


def test_hundreds_of_bf16_gradients_add_up():
    used, unused = matrix(torch.bfloat16), matrix(torch.bfloat16)
    unused.grad = torch.ones_like(unused)
    for number in range(600):
        with ft_memory.accumulate_without_bias([used, unused], str(number)):
            used.sum().backward()

    assert used.grad.float().mean() == pytest.approx(600, rel=0.005)  # To nearest, it would stop at 256.
    assert unused.grad.eq(1).all()
