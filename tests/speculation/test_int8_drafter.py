"""A CPU's int8 drafter leaves the text as it is, and keeps its acceptance."""

import pytest
import torch

from dflash import SamplingParams
from dflash.bench.shapes import shape_spec
from dflash.config import EngineOptions
from dflash.engine.resolve import resolve
from dflash.models.linear import Linear
from dflash.models.pair import PairSpec
from dflash.models.quant.int8 import Int8Linear
from dflash.ops import int8
from tests.support import tiny
from tests.support.oracles import solo, traces

pytestmark = pytest.mark.skipif(
    "fbgemm" not in torch.backends.quantized.supported_engines, reason="torch was built without FBGEMM"
)
CPU = torch.device("cpu")
PROMPTS, PARAMS = tiny.random_prompts([9, 17, 5, 12]), SamplingParams(max_tokens=30)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@torch.no_grad()
@pytest.mark.parametrize("method", ["forward", "gated", "logits"])
def test_each_row_is_near_its_product_whatever_the_other_rows_hold(method):
    source = Linear(70, 50, bias=True)
    source.weight.copy_(noise(50, 70) / 8), source.bias.copy_(noise(50) / 4)
    x = noise(6, 70) * torch.tensor([1, 1e-3, 1e3, 0, torch.nan, torch.inf])[:, None]
    x[0] = source.weight[0] = 1  # the largest sum, which must not overflow
    rounded = getattr(Int8Linear(source), method)
    got, wanted = rounded(x).view(6, -1), getattr(source, method)(x).view(6, -1)
    assert ((got - wanted).norm(dim=1) <= 0.04 * wanted.norm(dim=1))[:4].all()
    assert not got[4:].isfinite().any()
    torch.testing.assert_close(rounded(x[1:2]).flatten(), got[1], rtol=1e-6, atol=0)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_is_not_hidden(bad):
    weight = noise(5, 16)
    weight[3, 2] = bad
    assert int8.Int8Gemm(weight)(noise(1, 16)).isnan().tolist() == [[False, False, False, True, False]]


@pytest.mark.parametrize(
    ("name", "options"),
    [("windowed_pair", {}), ("hybrid_pair", {}), ("pair", {"speculation": "tree", "tree_size": 8})],
)
def test_each_request_has_its_text_and_its_solo_acceptance(request, name, options):
    pair = request.getfixturevalue(name)
    engine = pair.engine(max_batch=3, draft_quantization="int8", **options)
    stored, done = pair.engine(**options).generate(PROMPTS, PARAMS), engine.generate(PROMPTS, PARAMS)
    assert isinstance(engine.core.runner.step.proposer.target.head, Int8Linear)
    assert not isinstance(engine.pair.target.head, Int8Linear)
    assert traces(done) == solo(pair, PROMPTS, PARAMS, draft_quantization="int8", **options)
    for out, wanted in zip(done, stored, strict=True):
        assert out.token_ids == wanted.token_ids
        assert abs(len(out.emitted) - len(wanted.emitted)) <= 2


def test_auto_takes_int8_only_where_it_is_allowed_and_faster(pair):
    def is_int8(spec, dtype=torch.float32, **options):
        return resolve(EngineOptions(**options), spec.target, spec.draft, dtype, CPU).proposer.int8

    large = shape_spec("qwen3-4b")
    assert is_int8(large)
    assert not any(is_int8(large, speculation=mode) for mode in ("chain", "tree"))
    assert not is_int8(large, draft_quantization=None)
    assert not is_int8(large, torch.bfloat16)
    assert not is_int8(PairSpec.read(str(pair.target), str(pair.draft)))


@pytest.mark.parametrize("product", [lambda self, x: self.missing, lambda self, x: x.new_zeros(len(x), 32)])
def test_a_missing_or_wrong_op_fails_the_trial(monkeypatch, product):
    monkeypatch.setattr(int8.Int8Gemm, "__call__", product)
    assert not int8.has_int8.__wrapped__(CPU)
