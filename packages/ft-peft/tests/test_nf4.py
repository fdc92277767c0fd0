import pytest
import torch
from torch import nn

import ft_peft
from ft_peft import nf4

bnb = pytest.importorskip("bitsandbytes.functional")


def weight(rows, columns):
    return 0.02 * torch.randn(rows, columns, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("columns", [128, 576, 4096])
def test_a_weight_takes_at_most_four_and_a_quarter_bits(columns):
    assert 8 * sum(part.nbytes for part in nf4.encode(weight(8, columns))) <= 4.25 * 8 * columns


@pytest.mark.parametrize("outlier", [0.0, 2.0])
def test_it_is_as_accurate_as_bitsandbytes_with_exact_scales(outlier):
    original = weight(576, 576)
    original[:, 3] += outlier
    ours = nf4.decode(*nf4.encode(original), 576, torch.float32)
    theirs = bnb.dequantize_4bit(*bnb.quantize_4bit(original, quant_type="nf4"))

    assert (ours - original)[:, 64:].norm() < 1.02 * (theirs - original)[:, 64:].norm()


@pytest.mark.parametrize("chunk", [50, 1000, 2**20])
def test_the_cpu_decodes_every_byte_exactly_as_bitsandbytes(monkeypatch, chunk):
    monkeypatch.setattr(nf4, "_CHUNK_ELEMENTS", chunk)
    codes, *scales = nf4.encode(weight(37, 128))
    codes = torch.arange(codes.numel()).remainder(256).byte().view_as(codes)
    theirs = nf4._kernel()(codes, nf4._scales(*scales).flatten(), 64, "nf4", (37, 128), torch.float32)

    assert torch.equal(nf4.decode(codes, *scales, 100, torch.float32), theirs[:, :100])


def test_odd_widths_and_zero_rows_survive():
    original = weight(3, 70)
    original[1] = 0
    decoded = nf4.decode(*nf4.encode(original), 70, torch.float32)

    assert not decoded[1].any()
    assert (decoded - original).norm() < 0.12 * original.norm()


def test_rows_quantise_alone_as_they_do_together(monkeypatch):
    original = weight(576, 576)
    whole = nf4.encode(original)
    monkeypatch.setattr(nf4, "_CHUNK_ELEMENTS", 5000)

    torch.testing.assert_close(
        nf4.encode(original[100:293]), tuple(part[100:293] for part in whole), atol=0, rtol=0
    )


def test_quantising_a_stream_equals_quantising_in_place():
    loaded = nn.Sequential(nn.Linear(128, 32))
    empty = nn.Sequential(nn.Linear(128, 32, device="meta"))
    ft_peft.quantize_nf4(empty)
    streamed = dict(ft_peft.quantized_weights(empty, loaded.state_dict().items()))
    ft_peft.quantize_nf4(loaded)

    torch.testing.assert_close(streamed, dict(loaded.state_dict()), atol=0, rtol=0)
    assert {name: p.shape for name, p in empty.named_parameters()} == {
        name: t.shape for name, t in streamed.items()
    }


@pytest.mark.gpu("bitsandbytes")
def test_cuda_decodes_what_the_cpu_does():
    parts = nf4.encode(weight(576, 576).cuda())
    on_cpu = nf4.decode(*(part.cpu() for part in parts), 576, torch.float32)

    torch.testing.assert_close(nf4.decode(*parts, 576, torch.float32).cpu(), on_cpu)
