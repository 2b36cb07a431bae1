import pytest

from tests.support import tiny
from tests.support.families import write_family

WINDOWED = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True, "sliding_window": 8}


@pytest.fixture(scope="session")
def windowed_pair(pair, tmp_path_factory):
    """One draft layer sees 8 tokens, and the other all."""
    return tiny.TinyPair(pair.target, tiny.write_drafter(tmp_path_factory.mktemp("windowed"), pair.target, **WINDOWED))


@pytest.fixture(scope="session")
def hybrid_pair(tmp_path_factory):
    """It has all four pools."""
    folder = tmp_path_factory.mktemp("hybrid")
    target = write_family(folder / "target", "qwen3_5_text")
    return tiny.TinyPair(target, tiny.write_drafter(folder / "draft", target, **WINDOWED))


@pytest.fixture(params=["pair", "windowed_pair", "hybrid_pair"])
def any_pair(request):
    return request.getfixturevalue(request.param)
