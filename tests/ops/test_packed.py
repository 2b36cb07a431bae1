import pytest
import torch
import torch.nn.functional as F

from dflash.ops import packed

GENERATOR = torch.Generator().manual_seed(0)
X, BIAS = torch.randn(5, 256, generator=GENERATOR), torch.randn(300, generator=GENERATOR)


def weights(count):
    return [torch.randn(300, 256, generator=GENERATOR) / 16 for _ in range(count)]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")
def test_packed_weights_give_the_same_products_while_there_is_room(monkeypatch):
    first, second = weights(2)
    packed.pack([first, second], first.nbytes + 1)
    assert [hasattr(weight, "packed") for weight in (first, second)] == [True, False]
    wanted = F.linear(X, first, BIAS)
    assert packed.linear(X.clone().requires_grad_(), first, BIAS).requires_grad
    monkeypatch.delattr(F, "linear")
    with torch.no_grad():
        torch.testing.assert_close(packed.linear(X, first, BIAS), wanted)


needs_fbgemm = pytest.mark.skipif(
    "fbgemm" not in torch.backends.quantized.supported_engines, reason="torch was built without FBGEMM"
)


@needs_fbgemm
@pytest.mark.parametrize(
    ("stored", "size"), [(torch.bfloat16, 1), (torch.bfloat16, 1e-7), (torch.bfloat16, 1e7), (torch.float16, 1)]
)
def test_weights_from_16_bits_take_half_the_room_and_lose_nothing(stored, size):
    (weight,) = weights(1)
    weight[1] *= 1e-3
    weight = (weight * size).to(stored).float()
    packed.pack([weight], weight.nbytes // 2)
    assert hasattr(weight, "packed")
    x = X.clone()
    x[2, 7] = torch.nan
    with torch.no_grad():
        columns, got = packed.linear(torch.eye(256), weight), packed.linear(x, weight, BIAS * size)
    assert ((columns.T - weight).abs() <= 2**-24 * weight.abs().amax(1, keepdim=True)).all()
    torch.testing.assert_close(got / size, F.linear(x, weight, BIAS * size) / size, equal_nan=True)


@pytest.mark.parametrize("spoil", [lambda row: row[:1].add_(1e-6), lambda row: row.mul_(2.0**-40)])
def test_weights_that_float16_cannot_hold_are_not_rounded(spoil):
    weight = weights(1)[0].bfloat16().float()
    spoil(weight[-1])
    packed.pack([weight], weight.nbytes // 2)
    assert not hasattr(weight, "packed")


def missing(*arguments):
    raise AttributeError


@pytest.mark.parametrize("product", [missing, lambda weight: lambda x, bias: x.new_zeros(len(x), 300)])
def test_a_missing_or_wrong_op_leaves_the_plain_product(monkeypatch, product):
    for packer in ("_for_fbgemm", "_for_onednn"):
        monkeypatch.setattr(packed, packer, product)
    (weight,) = weights(1)
    packed.pack([weight], 2**30)
    with torch.no_grad():
        assert torch.equal(packed.linear(X, weight), F.linear(X, weight))
