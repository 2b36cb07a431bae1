"""A hybrid target with a drafter from `dflash train`: acceptance under padding, and the gate that guards it."""

from pathlib import Path

import pytest

from dflash import SamplingParams, known
from dflash.cli.config_file import read_config
from dflash.cli.eval_options import EVAL_FLAGS, GATE_FLAGS
from dflash.eval import evaluate, summarize
from dflash.prompts import load_prompts
from tests.support import faults
from tests.support.oracles import solo, traces
from tests.support.trained import train_drafter, trained_prompts

GATE = Path(__file__).parents[2] / "configs" / "gate-qwen.yaml"
PARAMS = SamplingParams(max_tokens=40)
RAW = [f"b{text}cd" for text in trained_prompts(7)[4:]]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_accepts_above_2_and_each_padded_request_equals_solo(hybrid_target, device, tmp_path, request):
    pair = request.getfixturevalue("hybrid_pair") if device == "cpu" else train_drafter(hybrid_target, tmp_path, device)
    engine = pair.engine(device=device, max_batch=4)
    assert summarize(evaluate(engine, trained_prompts(12, seed=5), PARAMS)).acceptance_length > 2
    alone = solo(pair, RAW, PARAMS, device=device)
    for first in range(3):
        padded = pair.engine(device=device, max_batch=4).generate(RAW[first:] + RAW[:first], PARAMS)
        assert traces(padded) == alone[first:] + alone[:first]


def test_a_tree_accepts_a_quarter_more_than_the_chain(hybrid_pair):
    runs = [evaluate(hybrid_pair.engine(speculation=kind), trained_prompts(8, 5), PARAMS) for kind in ("chain", "tree")]
    chain, tree = (summarize(run).acceptance_length for run in runs)
    assert tree >= 1.25 * chain


def test_a_deterministic_gate_takes_a_baseline_that_was_not(hybrid_pair, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("dflash.engine.resolve.can_be_batch_invariant", lambda dtype, device: True)
    (prompts := tmp_path / "prompts.txt").write_text("\n".join(trained_prompts(3)))
    flags, baseline = (*hybrid_pair.flags, "--prompts", prompts, "--max-tokens", 12), tmp_path / "baseline.json"
    assert "; deterministic" not in cli("eval", *flags, "--out", baseline)[1]
    code, out, _ = cli("check", *flags, "--baseline", baseline)
    assert (code, "; deterministic" in out, "0 of 3 texts differ" in out) == (0, True, True)


def test_the_qwen_gate_runs_three_requests_padded_to_four_on_the_published_pair():
    gate = read_config(GATE, GATE_FLAGS + EVAL_FLAGS)
    assert known.by_target(gate["model"]).drafter == gate["draft"]
    assert (len(load_prompts(gate["prompts"])), gate["max_batch"]) == (3, 4)


def test_the_qwen_gate_passes_and_fails_when_padding_goes_to_slot_0(hybrid_pair, cli, tmp_path, monkeypatch):
    """The tiny target knows only its own language, and answers of 40 tokens."""
    (prompts := tmp_path / "prompts.txt").write_text("\n".join(RAW))
    command = "check", "--config", GATE, *hybrid_pair.flags, "--prompts", prompts, "--max-tokens", PARAMS.max_tokens
    code, out, _ = cli(*command)
    assert (code, out.splitlines()[-1]) == (0, "the gate passed")
    faults.send_padding_to_slot_zero(monkeypatch)
    code, out, _ = cli(*command)
    assert code == 1
    assert "FAIL  request acceptance: under the floor of 2: 1 (" in out
