"""The drafter that ships in the package, with its real target."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from dflash import Engine, SamplingParams, known
from dflash.config import DEFAULT_TARGET
from dflash.eval import evaluate
from dflash.models.loading.source import Source
from dflash.prompts import load_prompts
from dflash.train.options import TrainOptions
from dflash.train.recipe import with_known_drafter
from tests.support.peer import PeerJob, run_peer


@pytest.fixture(scope="module")
def engine():
    with Engine(device="cpu", speculation="chain", max_batch=4) as engine:
        yield engine


def test_it_fits_in_25_megabytes():
    assert sum(file.stat().st_size for file in Path(known.DEFAULT_DRAFTER).iterdir()) <= 25_000_000


def test_it_has_a_name_for_other_targets_and_for_training(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert Source("default", "drafter").folder == Path(known.DEFAULT_DRAFTER)
    options = TrainOptions("prompts.txt", "out", init="auto")
    on_hub = SimpleNamespace(name=options.model, local=False, json=lambda name: {})
    assert with_known_drafter(options, on_hub).init == known.DEFAULT_DRAFTER


@pytest.mark.hub
@pytest.mark.peer
def test_the_authors_package_emits_the_same(engine):
    chats = [list(record.messages) for record in load_prompts(limit=3)]
    ours = engine.chat(chats, SamplingParams(max_tokens=32, ignore_eos=True))
    theirs = run_peer([PeerJob(DEFAULT_TARGET, known.DEFAULT_DRAFTER, done.prompt_token_ids, 32) for done in ours])
    assert [result.trace for result in theirs] == [(done.token_ids, done.emitted) for done in ours]
    assert all(done.acceptance_length > 1.5 for done in ours)


@pytest.mark.hub
def test_a_run_does_not_record_where_the_package_is_installed(engine):
    settings = evaluate(engine, ["Hello"], SamplingParams(max_tokens=2)).settings
    assert settings["draft"]["name"] == "default"
    assert str(Path(known.DEFAULT_DRAFTER).parent) not in json.dumps(settings)
