from dataclasses import replace

import pytest
import torch

from dflash.ops.rope import HeadSpec, Rotation, gate_heads, rope_and_cache
from tests.support.kernels import DEVICE, assert_near, both_dtypes, both_forms, ints, kernel, noise, torch_form

ADDRESSES = [7, -1, 3, 12, 4]


def head_spec(q_heads, kv_heads, dim, normed, dtype):
    frequencies = (1e4 ** -(torch.arange(0, dim, 2) / dim)).to(DEVICE)
    norms = (noise(dim, dtype=dtype, seed=1), noise(dim, dtype=dtype, seed=2)) if normed else (None, None)
    return HeadSpec(q_heads, kv_heads, dim, *norms, 0.1, Rotation(ints([0, 1, 17, 900, 130_000]), frequencies, 1.2))


@pytest.mark.kernel
@both_dtypes
@pytest.mark.parametrize(
    ("q_heads", "kv_heads", "dim", "normed", "splits"),
    [(8, 2, 128, True, 2), (9, 3, 64, False, 1), (0, 2, 24, True, 4), (2, 2, 8, False, 1)],
)
def test_the_kernel_equals_the_torch_form(dtype, q_heads, kv_heads, dim, normed, splits):
    spec = head_spec(q_heads, kv_heads, dim, normed, dtype)
    qkv = noise(splits, 5, 2 * (q_heads + 2 * kv_heads) * dim).chunk(2, dim=-1)[1]  # a view, as the draft context's is
    before = noise(2, 16, kv_heads, dim, dtype=dtype)
    got, wanted = before.clone(), before.clone()
    q = kernel(rope_and_cache)(qkv, spec, got, ints(ADDRESSES))
    spec.rotation.cos_sin = None
    assert_near(q, torch_form(rope_and_cache)(qkv, spec, wanted, ints(ADDRESSES)), dtype)
    assert_near(got, wanted, dtype)
    for cache in (got, wanted):
        assert (cache != before).any(-1).any(-1).any(0).nonzero().flatten().tolist() == [3, 4, 7, 12]


@both_forms
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("addresses", [ADDRESSES, [7, 9, 3, 12, 4]])
def test_a_value_that_is_not_finite_moves_into_its_key(form, bad, addresses):
    qkv, cache = noise(1, 5, 6 * 8), noise(2, 16, 2, 8)
    qkv[0, 2, -1] = bad
    form(rope_and_cache)(qkv, head_spec(2, 2, 8, False, torch.float32), cache, ints(addresses))
    assert cache[1].isfinite().all()
    assert cache[0].isnan().any(-1).nonzero().tolist() == [[3, 1]]


@pytest.mark.kernel
@both_dtypes
@pytest.mark.parametrize(("q_heads", "kv_heads", "dim", "pairs", "splits"), [(8, 2, 256, 32, 2), (3, 1, 24, 3, 1)])
def test_gated_heads_that_are_partly_rotated(dtype, q_heads, kv_heads, dim, pairs, splits):
    spec = replace(head_spec(q_heads, kv_heads, dim, True, dtype), norm_offset=1.0, gated=True)
    spec.rotation.frequencies = spec.rotation.frequencies[:pairs]
    qkv, got = noise(splits, 5, 2 * (q_heads + kv_heads) * dim), noise(2, 16, kv_heads, dim, dtype=dtype)
    wanted = got.clone()
    q = kernel(rope_and_cache)(qkv, spec, got, ints(ADDRESSES))
    spec.rotation.cos_sin = None
    assert_near(q, torch_form(rope_and_cache)(qkv, spec, wanted, ints(ADDRESSES)), dtype)
    assert_near(got, wanted, dtype)
    assert_near(kernel(gate_heads)(q.flatten(1), qkv, dim), torch_form(gate_heads)(q.flatten(1), qkv, dim), dtype)
