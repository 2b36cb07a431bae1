"""An option is honoured, or refused by name."""

import math
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dflash import Completion, Engine, KvCacheConfig, OptionError, SamplingParams
from dflash.config import EngineOptions

BAD = {
    SamplingParams: {
        "max_tokens": [0, 1.0, "5", True, None],
        "temperature": [-0.1, math.nan, math.inf, np.float32("inf"), 10**400, "1", True],
        "top_k": [-1, 1.5],
        "top_p": [0, 1.01],
        "min_p": [-0.1, 2],
        "seed": [2**64, 1.0],
        "stop": ["", ["a", ""], [1], None, b"a"],
        "stop_token_ids": [2, [-1], ["2"], "2"],
        "ignore_eos": ["false", 1],
        "logprobs": [-1],
        "repetition_penalty": [0, np.ones(2)],
        "presence_penalty": [math.nan],
        "frequency_penalty": ["1"],
        "min_tokens": [-1, None],
        "logit_bias": ["{", {-1: 1}, {1: math.nan}],
        "prompt_logprobs": [21, True],
        "json_schema": ["", int, {"const": math.nan}, {"enum": {1}}],
        "regex": ["", b"a"],
        "choice": [[""], [1]],
        "grammar": ["a\0"],
    },
    KvCacheConfig: {
        "max_bytes": [0, 1e9, "1GB", 10**400],
        "page_size": [0, 2**20],
        "kernel_page_size": [0],
        "pool_ratio": [0.8, "0.8,0.2", {"target": 1}, {0.8, 0.2}],
        "avg_seq_len": [0],
        "prefix_caching": ["no"],
        "interleave": [0, 1.5],
        "dtype": ["int8", 8],
    },
    EngineOptions: {
        "model": ["", " ", None, 3],
        "draft": ["", False],
        "device": ["gpu", "cuda:", "cuda:-1", None],
        "dtype": ["int8", None, torch.int8],
        "max_batch": [0, 4097, 2.0, True],
        "max_seq_len": [1, "64"],
        "block_size": [1, 65],
        "speculation": ["none", None],
        "tree_size": [0],
        "max_prefill_tokens": [0],
        "kv_cache": [{"max_bytes": 1}],
        "deterministic": ["yes"],
        "tensor_parallel": [0],
        "context_parallel": [0],
        "trust_special_tokens": ["yes"],
        "draft_quantization": ["int4", True],
        "revision": ["", "v 1", "../main", 2],
        "draft_revision": ["", "/main", True],
        "adapter": ["", 3, ["one", "two"]],
        "quantization": ["int4", True],
        "lookup": ["yes", 1],
        "sampled_drafts": ["no"],
    },
}


@pytest.mark.parametrize("options", BAD)
def test_a_bad_value_of_each_option_is_named(options):
    assert list(BAD[options]) == [option.name for option in fields(options)]
    for name, values in BAD[options].items():
        for value in values:
            with pytest.raises(OptionError, match=name):
                options(**{name: value})


ANYTHING = st.recursive(st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary(), st.lists)


@given(ANYTHING)
def test_any_value_is_kept_or_refused_by_name(value):
    for options, names in BAD.items():
        for name in names:
            try:
                kept = getattr(options(**{name: value}), name)
            except OptionError as error:
                kept = error
            assert name in str(kept) or kept in (value, (value,)) or repr(list(kept)) == repr(value)


def test_values_become_plain_and_cannot_change_afterwards():
    stops = ["a"]
    params = SamplingParams(np.int64(3), np.float32(0.5), stop=stops, stop_token_ids=np.array([2]))
    stops.append("b")
    assert repr(params) == repr(SamplingParams(3, 0.5, stop="a", stop_token_ids=(2,)))
    options = EngineOptions(Path("org/name"), device=torch.device("cpu"), dtype=torch.bfloat16)
    assert (options.model, options.device, options.dtype) == (str(Path.cwd() / "org/name"), "cpu", "bfloat16")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_batch_size": 2}, "unknown option 'max_batch_size'; did you mean 'max_batch'"),
        ({"device": "cuda:63"}, "torch sees"),
        ({"max_seq_len": 257}, "max_seq_len is 257, but the target has only 256"),
        ({"kv_cache": KvCacheConfig(max_bytes=1000)}, "max_bytes is 1,000"),
        ({"kv_cache": KvCacheConfig(avg_seq_len=65), "max_seq_len": 64}, "avg_seq_len"),
        ({"kv_cache": KvCacheConfig(pool_ratio=[1])}, "pool_ratio.*target, draft"),
        ({"kv_cache": KvCacheConfig(pool_ratio=[0.5, 0.4])}, "sum to 1"),
    ],
)
def test_options_that_do_not_fit_are_refused_before_weights_load(pair, monkeypatch, options, words):
    monkeypatch.setattr("dflash.models.pair.load_weights", lambda *_: pytest.fail("the weights were loaded"))
    with pytest.raises(OptionError, match=words):
        pair.engine(**options)


def test_page_sizes():
    with pytest.raises(OptionError, match=r"kernel_page_size \(12\) must divide page_size \(32\)"):
        KvCacheConfig(page_size=32, kernel_page_size=12)
    assert KvCacheConfig(page_size=32).page_sizes == (32, 32)
    assert [KvCacheConfig(kernel_page_size=size).page_sizes for size in (4, 12, 64)] == [(16, 4), (24, 12), (64, 64)]


def test_extreme_values_run(pair):
    params = SamplingParams(max_tokens=10**30, temperature=1e300, top_k=10**30, top_p=1e-300, seed=2**64 - 1)
    (out,) = Engine(pair.target, draft=None, max_seq_len=8).generate([[1, 2]], params)
    assert (len(out.token_ids), out.finish_reason) == (6, "length")


def test_acceptance_length_counts_verify_steps_only():
    assert Completion("", [1] * 6, [1], "length", [4, 1]).acceptance_length == 2.5
    assert Completion("", [1], [1], "length", []).acceptance_length is None
