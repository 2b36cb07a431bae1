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


def missing(*arguments):
    raise AttributeError


@pytest.mark.parametrize("product", [missing, lambda x, weight, bias: x.new_zeros(len(x), 300)])
def test_a_missing_or_wrong_op_leaves_the_plain_product(monkeypatch, product):
    monkeypatch.setattr(packed, "_gemm", product)
    (weight,) = weights(1)
    packed.pack([weight], 2**30)
    with torch.no_grad():
        assert torch.equal(packed.linear(X, weight), F.linear(X, weight))
