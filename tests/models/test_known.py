"""`draft="auto"`, against a hub that holds configs and nothing else."""

import json

import pytest

from dflash import CheckpointError, Engine, OptionError, known
from dflash.bench.shapes import shape_configs
from dflash.models.pair import PairSpec

TARGET, DRAFTER = shape_configs("qwen3.5-4b")
BASE, ITS_DRAFTER = "Qwen/Qwen3.5-4B", "z-lab/Qwen3.5-4B-DFlash"


@pytest.fixture
def publish(hub, tmp_path):
    def with_config(name, config, card=None):
        (folder := tmp_path / name).mkdir(parents=True)
        (folder / "config.json").write_text(json.dumps(config))
        if card is not None:
            (folder / "README.md").write_bytes(card)
        hub.publish(name, folder)

    return with_config


@pytest.mark.parametrize("published", known.PAIRS, ids=lambda pair: pair.target)
def test_auto_finds_the_published_drafter(hub, publish, published):
    publish(published.target, TARGET)
    publish(published.drafter, DRAFTER)
    assert PairSpec.read(published.target, "auto").draft_source.name == published.drafter
    assert hub.downloaded() == {(published.target, "config.json"), (published.drafter, "config.json")}


@pytest.mark.parametrize(
    ("target", "drafter"),
    [
        ("Qwen/Qwen3.8-27B", "z-lab/Qwen3.8-27B-DFlash2"),
        ("Qwen/Qwen3.5-122B-A10B", "z-lab/Qwen3.5-122B-A10B-DFlash"),
        ("Qwen/Qwen3.5-397B-A17B", "z-lab/Qwen3.5-397B-A17B-DFlash"),
        ("Qwen/Qwen3-30B-A3B", "RedHatAI/Qwen3-30B-A3B-speculator.dflash"),
        ("Qwen/Qwen3-30B-A3B-Instruct-2507", "RedHatAI/Qwen3-30B-A3B-Instruct-2507-speculator.dflash"),
    ],
)
def test_the_names_of_the_larger_pairs(target, drafter):
    assert known.by_target(target).drafter == drafter


@pytest.mark.parametrize(
    ("keys", "card"),
    [
        ({"_name_or_path": BASE}, None),
        ({"_name_or_path": "/data/models/Qwen3.5-4B/"}, None),
        ({"base_model_name_or_path": BASE}, None),
        ({"_name_or_path": "out/checkpoint-9"}, f"---\nbase_model: {BASE}\n---\nText".encode()),
        ({}, f"--- \r\nbase_model:\r\n- me/other\r\n- {BASE}\r\n---\r\n".encode()),
        ({}, f"---\nbase_model: {BASE}\n---\n".encode("utf-8-sig")),
        ({}, f"---\nbase_model: {BASE}\n---\nCaf\u00e9".encode("cp1252")),
    ],
)
def test_a_fine_tune_gets_the_drafter_of_its_base(publish, keys, card):
    publish("me/tuned", TARGET | keys, card)
    publish(ITS_DRAFTER, DRAFTER)
    assert PairSpec.read("me/tuned", "auto").draft_source.name == ITS_DRAFTER


@pytest.mark.parametrize(
    "card", [f"Like {BASE}".encode(), b"---\nbase_model: [\n---\n", b"---\n- 1\n---\n", b"---\nbase_model: 3\n---\n"]
)
def test_a_card_that_names_no_base(publish, card):
    publish("me/tuned", TARGET, card)
    with pytest.raises(OptionError, match="no drafter is known for me/tuned"):
        PairSpec.read("me/tuned", "auto")


@pytest.mark.parametrize(
    ("name", "target", "drafter", "error", "message"),
    [
        ("someone/Qwen3.5-4B", {}, {}, OptionError, "no drafter is known for someone/Qwen3.5-4B"),
        (BASE, {"model_type": "gpt_oss"}, {}, CheckpointError, "model_type 'gpt_oss'"),
        (BASE, {"quantization_config": {"bits": 4}}, {}, CheckpointError, "quantised weights"),
        (BASE, {}, {"architectures": ["Eagle3"]}, CheckpointError, "Eagle3"),
        (BASE, {}, {"num_target_layers": 36}, CheckpointError, "made for another target"),
    ],
)
def test_a_refusal_comes_before_any_weights_are_fetched(hub, publish, name, target, drafter, error, message):
    publish(name, TARGET | target)
    publish(ITS_DRAFTER, DRAFTER | drafter)
    with pytest.raises(error, match=message):
        Engine(name, device="cpu", lookup=False)
    assert not [file for _, _, file in hub.asked if "safetensors" in file]
