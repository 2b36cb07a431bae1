"""Each family's logits equal those of `transformers`, in every pass that the engine makes."""

import pytest
import torch

from dflash import Engine, KvCacheConfig, SamplingParams
from dflash.models import families
from dflash.models.views import run_target
from tests.support import tiny
from tests.support.oracles import plain, plain_model

PROMPT = tiny.random_prompts([23], vocabulary=50)[0]
ROPES = {
    "default": {},
    "linear": {"factor": 4.0},
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 64},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32},
}


def assert_passes_match(target, oracle=None, draft=None, chunk=64, dtype="float32", tolerance=2e-4):
    """Returns the number of rows in each pass."""
    options = {"max_batch": 1, "max_prefill_tokens": chunk, "kv_cache": KvCacheConfig(page_size=4)}
    engine = Engine(target, draft=draft, device="cpu", dtype=dtype, speculation="chain", **options)
    passes, text = [], []
    hook = engine.pair.target.register_forward_hook(lambda _, given, out: passes.append((*given[:2], out[0])))
    engine.generate([PROMPT], SamplingParams(max_tokens=4))
    hook.remove()
    for tokens, positions, hidden in passes:
        start = int(positions[0])
        text[start:] = tokens.tolist()
        expected = plain_model(oracle or target)(torch.tensor([text])).logits[0]
        first = len(text) - 1 if start < len(PROMPT) else start  # prefill gives only its last row
        torch.testing.assert_close(engine.pair.target.logits(hidden), expected[first:], atol=tolerance, rtol=0)
    every_row, _ = run_target(engine.pair.target, torch.tensor([text]))
    torch.testing.assert_close(engine.pair.target.logits(every_row), expected, atol=tolerance, rtol=0)
    assert text[: len(PROMPT)] == PROMPT
    return [len(tokens) for tokens, *_ in passes]


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen3", {}),
        ("qwen3", {"tie_word_embeddings": True, "attention_bias": True, "rms_norm_eps": 0.01}),
        ("qwen2", {}),
        ("qwen2", {"tie_word_embeddings": True, "num_key_value_heads": 1}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 12}),
        ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 4}),
    ],
)
def test_prefill_chunks_decode_and_verify(tmp_path, family, keys):
    target = tiny.write_target(tmp_path / "target", family, shard_size="20KB", vocab_size=50, **keys)
    assert len(list(target.glob("*.safetensors"))) > 2
    assert assert_passes_match(target) == [23, 1, 1, 1]
    draft = tiny.write_drafter(tmp_path / "draft", target)
    assert assert_passes_match(target, draft=draft, chunk=9)[:4] == [9, 9, 5, 4]


@pytest.mark.parametrize("family", ["qwen3", "qwen2", "llama"])
@pytest.mark.parametrize("kind", ROPES)
def test_rope_under_new_and_old_keys(tmp_path, family, kind):
    rope = {"rope_type": kind, "rope_theta": 500.0, **ROPES[kind]}
    new, old = (tiny.write_target(tmp_path / name, family, vocab_size=50, rope_parameters=rope) for name in "no")
    assert_passes_match(new, chunk=16)
    scaling = {"rope_type" if family == "llama" else "type": kind, **ROPES[kind]} if ROPES[kind] else None
    tiny.edit_config(old, rope_parameters=..., rope_theta=500, rope_scaling=scaling)
    assert_passes_match(old, oracle=new)


def test_the_comparison_sees_a_wrong_rope(tmp_path):
    right, wrong = (tiny.write_target(tmp_path / name, vocab_size=50) for name in "rw")
    tiny.edit_config(wrong, rope_parameters={"rope_type": "default", "rope_theta": 10100.0})
    with pytest.raises(AssertionError, match="not close"):
        assert_passes_match(wrong, oracle=right)


def test_yarn_added_to_a_config_with_the_new_keys_keeps_the_base(tmp_path):
    """Qwen's model cards ask users to add `rope_scaling` by hand."""
    rope = {"rope_type": "yarn", "rope_theta": 500.0, **ROPES["yarn"]}
    whole, edited = (tiny.write_target(tmp_path / name, vocab_size=50, rope_parameters=rope) for name in "we")
    base = {"rope_type": "default", "rope_theta": 500.0}
    tiny.edit_config(edited, rope_parameters=base, rope_scaling={"type": "yarn", **ROPES["yarn"]})
    assert_passes_match(edited, oracle=whole)


def test_yarn_extends_the_positions(tmp_path):
    rope = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 256}
    assert Engine(tiny.write_target(tmp_path, rope_parameters=rope), draft=None, device="cpu").max_seq_len == 1024


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.6), ("float16", 0.08)])
def test_half_precision_is_close(tmp_path, dtype, tolerance):
    assert_passes_match(tiny.write_target(tmp_path, "llama", vocab_size=50), dtype=dtype, tolerance=tolerance)


def test_the_view_without_a_cache_gives_the_same_logits_and_taps(pair):
    tokens, target = torch.tensor(tiny.random_prompts([12, 12])), pair.engine().pair.target
    hidden, features = run_target(target, tokens, taps=(2, 0))
    expected = plain_model(pair.target)(tokens, output_hidden_states=True)
    torch.testing.assert_close(target.logits(hidden), expected.logits.flatten(0, 1), atol=2e-4, rtol=0)
    taps = torch.cat((expected.hidden_states[3], expected.hidden_states[1]), -1)
    torch.testing.assert_close(features, taps.flatten(0, 1), atol=2e-4, rtol=0)


@pytest.mark.hub
def test_the_default_target_writes_what_transformers_does():
    with Engine(draft=None, device="cpu", max_batch=1, max_seq_len=64) as engine:
        (out,) = engine.chat([[{"role": "user", "content": "Why is the sea salty?"}]], SamplingParams(max_tokens=6))
        tokenizer = engine.pair.tokenizer
    assert out.token_ids == plain(tokenizer.backend.name_or_path, out.prompt_token_ids, 6)
    assert "sea" in out.text
    assert tokenizer.eos_ids == {2}


def test_a_llama_like_family_is_one_entry(tmp_path, monkeypatch):
    mistral = families.Family("mistral", "MistralForCausalLM", fixed={"sliding_window": (None,)})
    monkeypatch.setattr(families, "FAMILIES", (*families.FAMILIES, mistral))
    folder = tiny.write_target(tmp_path, "mistral", sliding_window=None)
    (prompt,) = tiny.random_prompts([9])
    (out,) = Engine(folder, draft=None, device="cpu").generate([prompt], SamplingParams(max_tokens=20))
    assert out.token_ids == plain(folder, prompt, 20)
