"""The sizes of prefill chunks beside requests that decode."""

from dataclasses import replace

import pytest
import torch

from dflash.bench.shapes import shape_spec
from dflash.config import EngineOptions
from dflash.engine.resolve import resolve
from dflash.scheduler.prefill_budget import PrefillBudget


def config_of(shape):
    return resolve(EngineOptions(), shape_spec(shape).target, None, torch.bfloat16, torch.device("cpu"))


@pytest.mark.parametrize(("start", "size"), [(0, 2048), (4000, 1408), (16000, 768), (32000, 512), (10**6, 128)])
def test_a_chunk_is_the_longest_that_takes_no_more_time_than_the_first(start, size):
    assert PrefillBudget(2048, 9856, beside_decodes=True).take(start, 10**6) == size
    assert PrefillBudget(2048, 9856, beside_decodes=False).take(start, 10**6) == 2048


def test_the_end_of_a_long_prompt_leaves_its_time_and_not_its_tokens_to_the_next():
    budget = PrefillBudget(2048, 9856, beside_decodes=True)
    assert (budget.take(16000, 400), budget.is_spent) == (400, False)
    assert (budget.take(0, 5000), budget.is_spent) == (1024, True)


@pytest.mark.parametrize("shape", ["qwen3-4b", "qwen3.5-4b", "qwen3-30b-a3b", "qwen3.6-35b-a3b"])
def test_the_break_even_follows_the_weights_that_a_token_meets(shape):
    config, (target, _) = config_of(shape), shape_spec(shape).on_meta()
    spec, met = config.target, 0
    for name, weight in target.layers.named_parameters():
        met += weight.numel() * (spec.experts.top / spec.experts.count if ".experts." in name else 1)
    for_each_key = 2 * spec.attention_layers * spec.heads * spec.head_dim
    assert config.break_even == pytest.approx(0.8 * met / for_each_key, rel=0.005)
    assert replace(config, options=EngineOptions(context_parallel=2)).break_even == 2 * config.break_even
