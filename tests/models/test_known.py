"""`draft="auto"`, against a hub that holds configs and nothing else."""

import json

import pytest

from dflash import CheckpointError, Engine, OptionError, known
from dflash.bench.shapes import shape_configs
from dflash.models.pair import PairSpec

TARGET, DRAFTER = shape_configs("qwen3.5-4b")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The configs by hub id, and the files that were asked for."""
    configs, asked = {}, []

    def download(name, file, revision=None):
        asked.append((name, file))
        (path := tmp_path / name / file).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(configs[name]))
        return path

    monkeypatch.setattr("dflash.models.loading.source.hf_hub_download", download)
    monkeypatch.setattr("dflash.models.loading.source.try_to_load_from_cache", lambda name, file, revision: file)
    return configs, asked


@pytest.mark.parametrize("published", known.PAIRS, ids=lambda pair: pair.target)
def test_auto_finds_the_published_drafter(hub, published):
    configs, asked = hub
    configs |= {published.target: TARGET, published.drafter: DRAFTER}
    assert PairSpec.read(published.target, "auto").draft_source.name == published.drafter
    assert asked == [(published.target, "config.json"), (published.drafter, "config.json")]


@pytest.mark.parametrize(
    ("name", "target", "drafter", "error", "message"),
    [
        ("someone/Qwen3.5-4B", {}, {}, OptionError, "no drafter is known for someone/Qwen3.5-4B"),
        ("Qwen/Qwen3.5-4B", {"model_type": "gpt_oss"}, {}, CheckpointError, "model_type 'gpt_oss'"),
        ("Qwen/Qwen3.5-4B", {"quantization_config": {"bits": 4}}, {}, CheckpointError, "quantised weights"),
        ("Qwen/Qwen3.5-4B", {}, {"architectures": ["Eagle3"]}, CheckpointError, "Eagle3"),
        ("Qwen/Qwen3.5-4B", {}, {"num_target_layers": 36}, CheckpointError, "made for another target"),
    ],
)
def test_a_refusal_comes_before_any_weights_are_fetched(hub, monkeypatch, name, target, drafter, error, message):
    configs, asked = hub
    configs |= {name: TARGET | target, "z-lab/Qwen3.5-4B-DFlash": DRAFTER | drafter}
    monkeypatch.delattr("dflash.models.loading.source.Source.weight_files")
    with pytest.raises(error, match=message):
        Engine(name, device="cpu")
    assert {file for _, file in asked} == {"config.json"}
