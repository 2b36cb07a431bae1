import pytest

from tests.support import families, tiny

WINDOWED = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True, "sliding_window": 8}
SECOND = {"conv_kernel_size": 3, "conv_group_size": 8, "selector_rank": 5, "selector_top_k": 3}
TWO_KEY_HEADS = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}


@pytest.fixture(scope="session")
def pairs(pair, tmp_path_factory):
    """Between them they hold every kind of tensor, and every way of dividing one."""
    folder = tmp_path_factory.mktemp("pairs")
    biases = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
    odd = tiny.write_target(folder / "odd", "llama", vocab_size=7, num_key_value_heads=1, **biases)
    hybrid = families.write_family(folder / "hybrid", "qwen3_5_text", **TWO_KEY_HEADS)
    second = {"architectures": ["DFlash2DraftModel"], "own": SECOND}
    whole = {"num_attention_heads": 3, "num_key_value_heads": 1}
    return {
        "dense": pair,
        "odd": tiny.TinyPair(odd, tiny.write_drafter(folder / "replicated", odd, **whole)),
        "second": tiny.TinyPair(pair.target, tiny.write_drafter(folder / "second", pair.target, **second)),
        "hybrid": tiny.TinyPair(hybrid, tiny.write_drafter(folder / "windowed", hybrid, **WINDOWED)),
        "experts": families.write_pair(folder / "experts", "qwen3_moe"),
        "hybrid_experts": families.write_pair(folder / "both", "qwen3_5_moe"),  # with one key head
    }
