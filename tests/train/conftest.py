import json

import pytest

from tests.support import tiny


@pytest.fixture(scope="session")
def letters(tmp_path_factory):
    """400 prompts in the letters of the `pair` fixture."""
    path = tmp_path_factory.mktemp("prompts") / "letters.jsonl"
    prompts = tiny.random_prompts([4 + n % 9 for n in range(400)], seed=11)
    path.write_text("".join(json.dumps({"prompt": "".join("abcdef"[t] for t in ids)}) + "\n" for ids in prompts))
    return path


@pytest.fixture
def quick(pair, letters, tmp_path):
    """The keywords of a run of about a second."""
    sizes = {"limit": 40, "max_tokens": 16, "block_size": 4, "batch_tokens": 96, "batch_anchors": 16, "steps": 6}
    return {"model": pair.target, "prompts": letters, "out": tmp_path / "out", "device": "cpu", "log": None, **sizes}
