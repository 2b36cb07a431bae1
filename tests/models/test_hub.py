"""Models from a hub that works, fails or has moved on."""

import json
import shutil
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from dflash import CheckpointError, Engine, OptionError, SamplingParams
from dflash.config import EngineOptions
from dflash.engine.startup import _check_commits
from dflash.errors import RankError
from dflash.eval import compare, evaluate, load_run
from dflash.models.pair import PairSpec
from tests.support import tiny
from tests.support.oracles import traces

PARAMS = SamplingParams(max_tokens=20)
FLAGS = ("--model", "me/target", "--draft", "me/draft", "--device", "cpu")


@pytest.fixture
def commits(hub, pair):
    return hub.publish("me/target", pair.target), hub.publish("me/draft", pair.draft)


def engine(**options):
    return Engine("me/target", **{"draft": "me/draft", "device": "cpu", "speculation": "chain"} | options)


def run(loaded):
    return traces(loaded.generate(["abcdef"], PARAMS))


def snapshot(tmp_path):
    (folder,) = (tmp_path / "cache/models--me--target/snapshots").iterdir()
    return folder


@pytest.mark.parametrize("failure", [429, 503, "drop", "hang"])
@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_cached_pair_loads_without_waiting_for_the_hub(hub, commits, monkeypatch, caplog, failure, is_mirror):
    hub.is_mirror = is_mirror
    before = run(engine())
    hub.failure, hub.asked = failure, []
    if failure == "hang":
        monkeypatch.setattr("dflash.models.loading.hub.QUICK_SECONDS", 0.2)
    assert run(engine()) == before
    assert len(hub.asked) <= (1 if failure == "hang" else 2)
    assert f"using the cached commit {commits[0][:12]}" in caplog.text
    assert ("going on without" in caplog.text) == is_mirror


def test_a_hub_that_begins_to_throttle_in_mid_load(hub, commits):
    hub.is_mirror = True
    before = run(engine())
    spec = PairSpec.read("me/target", "me/draft")
    hub.failure, hub.asked = 429, []
    assert run(Engine.from_options(EngineOptions(device="cpu", speculation="chain"), spec)) == before
    assert len(hub.asked) == 1


def test_a_sharded_model_does_not_miss_the_single_file(hub, tmp_path, caplog):
    hub.is_mirror = True
    tiny.write_letter_tokenizer(folder := tiny.write_target(tmp_path / "sharded", shard_size="40KB"), 6)
    hub.publish("me/target", folder)
    before = run(engine(draft=None))
    hub.failure = 503
    assert run(engine(draft=None)) == before
    assert "model.safetensors" not in caplog.text
    min(snapshot(tmp_path).glob("model-*")).unlink()
    with pytest.raises(CheckpointError, match=r"model-00001-.* is not cached"):
        engine(draft=None)


@pytest.mark.parametrize("offline", [False, True])
@pytest.mark.parametrize("file", ["model.safetensors", "tokenizer.json", "tokenizer_config.json"])
def test_a_needed_file_that_is_not_cached_is_not_taken_as_absent(hub, commits, tmp_path, monkeypatch, file, offline):
    before = run(engine())
    (snapshot(tmp_path) / file).unlink()
    hub.failure = 503
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    with pytest.raises(CheckpointError, match=f"{file} is not cached, and the hub did not give it.*try again"):
        engine()
    hub.failure = None
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert run(engine()) == before


def test_an_optional_file_that_is_not_cached_is_named_and_fetched_later(hub, commits, tmp_path, caplog):
    engine()
    (file := snapshot(tmp_path) / "generation_config.json").unlink()
    hub.failure = 429
    engine()
    assert caplog.text.count("going on without generation_config.json") == 1
    hub.failure = None
    engine()
    assert file.is_file()


def test_a_cache_that_another_tool_filled_learns_what_is_absent(hub, commits, tmp_path, caplog):
    engine()
    shutil.rmtree(tmp_path / "cache/models--me--target/.no_exist")
    engine()
    hub.failure = 503
    engine()
    assert "going on without" not in caplog.text


def test_the_doctor_does_not_blame_the_checkpoint_for_the_hub(hub, commits, cli):
    assert cli("plan", *FLAGS)[0] == 0
    hub.failure = 503
    assert cli("plan", *FLAGS)[0] == 0
    code, out, err = cli("doctor", *FLAGS)
    assert (code, out) == (2, "")
    assert "is not cached" in err


def test_a_revision_keeps_a_drafter_that_was_retrained(hub, commits, pair, tmp_path):
    hub.publish("me/draft", pair.draft, "v1")
    before = evaluate(engine(), ["abcdef"], PARAMS)
    later = tiny.TinyPair(pair.target, tiny.write_drafter(tmp_path / "later", pair.target, seed=5))
    commit = hub.publish("me/draft", later.draft)
    assert run(engine()) == run(later.engine()) != run(pair.engine())
    assert run(engine(draft_revision="v1")) == run(engine(draft_revision=commits[1])) == run(pair.engine())
    assert (before.settings["model"]["commit"], before.settings["draft"]["commit"]) == commits
    assert evaluate(engine(), ["abcdef"], PARAMS).settings["draft"]["commit"] == commit


def test_training_starts_from_the_drafters_revision(hub, pair, cli, tmp_path):
    hub.publish("me/draft", pair.draft, "v1")
    hub.publish("me/draft", tiny.write_drafter(tmp_path / "later", pair.target, seed=5))
    (tmp_path / "prompts.txt").write_text("abcdef\nfedcba\n")
    flags = "--model", pair.target, "--device=cpu", "--prompts", tmp_path / "prompts.txt", "--max-tokens=12"
    flags += "--batch-tokens=64", "--batch-anchors=8", "--steps=1", "--held-out=0"

    def trained(out, *init):
        assert cli("train", *flags, "--out", tmp_path / out, "--init", *init)[0] == 0
        return (tmp_path / out / "model.safetensors").read_bytes()

    assert trained("a", "me/draft", "--init-revision=v1") == trained("b", pair.draft) != trained("c", "me/draft")
    assert "from `me/draft` at `v1`" in (tmp_path / "a/README.md").read_text()
    for init, words in (
        (["--init=me/draft"], "has no revision 'v2'"),
        (["--init", pair.draft], "init_revision is for a hub id"),
        ([], "no drafter to start from"),
    ):
        assert words in cli("train", *flags, "--out", tmp_path / "d", "--init-revision=v2", *init)[2]


def test_a_run_records_what_was_loaded_and_compares_with_a_folder(hub, commits, pair, tmp_path):
    loaded = engine()
    hub.publish("me/target", tiny.write_target(tmp_path / "later", seed=5))
    from_hub, from_folder = (evaluate(one, ["abcdef"], PARAMS) for one in (loaded, pair.engine()))
    assert from_hub.settings["model"] == from_folder.settings["model"] | {"name": "me/target", "commit": commits[0]}
    compare(from_folder, from_hub)


def test_a_pinned_commit_that_is_cached_asks_nothing(hub, commits):
    pins = {"revision": commits[0], "draft_revision": commits[1]}
    engine(**pins)
    hub.asked = []
    engine(**pins)
    assert hub.asked == []


@pytest.mark.parametrize("command", ["generate", "plan", "bench", "eval", "doctor", "train"])
def test_every_command_opens_the_revision(hub, pair, cli, tmp_path, command):
    """Neither repository has a main branch."""
    commits = hub.publish("me/target", pair.target, "refs/pr/1"), hub.publish("me/draft", pair.draft, "v1")
    (prompts := tmp_path / "prompts.txt").write_text("abcdef\nfedcba\n")
    measured = "--prompts", prompts, "--max-tokens", 12, "--out", tmp_path / "out"
    own = {
        "generate": ("abc", "--max-tokens", 2),
        "plan": (),
        "bench": ("--context", 8, "--steps", 1),
        "train": (*measured, "--answers-only"),
    }.get(command, measured)
    drafter = () if command == "train" else ("--draft", "me/draft", "--draft-revision", "v1")
    code, _, err = cli(command, "--model", "me/target", "--revision", "refs/pr/1", "--device", "cpu", *drafter, *own)
    assert code in ((0, 1) if command == "doctor" else (0,)), err
    if command in ("eval", "doctor"):
        settings = load_run(tmp_path / "out").settings
        assert (settings["model"]["commit"], settings["draft"]["commit"]) == commits


def test_the_server_reads_the_revisions_generation_config(hub, commits, spare, cli):
    (spare.target / "generation_config.json").write_text(json.dumps({"top_p": 7}))
    hub.publish("me/target", spare.target, "v2")
    code, _, err = cli("serve", *FLAGS, "--revision", "v2", "--host", "127.0.0.1", "--port", 0)
    assert code == 2
    assert "top_p in generation_config.json" in err


def test_a_revision_that_cannot_be_honoured(hub, commits, pair):
    with pytest.raises(CheckpointError, match="me/draft has no revision 'v9'"):
        engine(draft_revision="v9")
    with pytest.raises(OptionError, match="draft_revision is given, but there is no drafter"):
        engine(draft=None, draft_revision="main")
    for option in ("revision", "draft_revision"):
        with pytest.raises(OptionError, match=f"^{option} is for a hub id, and .* is a folder"):
            pair.engine(**{option: "main"})


def test_ranks_must_load_one_commit(commits):
    def beside(*other):
        _check_commits(engine().pair, SimpleNamespace(objects=lambda what, state, own: [own, other]))

    beside(commits[0], None, None)  # that rank has the drafter in a folder
    with pytest.raises(RankError, match=r"different commits of the drafter.*draft_revision"):
        beside(commits[0], "0" * 40, None)


def test_a_drafter_that_cannot_be_had_points_to_plain_decoding(hub, commits):
    PairSpec.read("me/target", None)
    hub.failure = 503
    with pytest.raises(CheckpointError, match=r"the drafter me/draft .*503.*--no-draft"):
        engine()
