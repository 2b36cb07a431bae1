import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from dflash import Engine, KvCacheConfig, OptionError, SamplingParams
from dflash.cache.paged import PagedCache
from dflash.eval import RequestResult, load_run
from dflash.eval.doctor import diagnose, evidence, workload_checks
from dflash.eval.doctor.evidence import Contradictions, Evidence
from dflash.eval.doctor.replay import Case
from dflash.models.drafters.dflash import Drafter
from dflash.prompts import PromptRecord
from dflash.speculation.dflash import DFlashProposer
from tests.models.test_drafter import DFLASH2, MIXED
from tests.models.test_speculators import converted
from tests.support import families, faults, tiny
from tests.support.trained import TAPS, trained_prompts

PARAMS = SamplingParams(max_tokens=32)
SUITED = trained_prompts(6, seed=1)
PLACES = [
    ("cpu", "float32"),
    ("cpu", "bfloat16"),
    pytest.param("cuda", "bfloat16", marks=pytest.mark.gpu),
]


@pytest.fixture
def doctor(trained_pair):
    def run(prompts=7, params=PARAMS, *, thinking=None, raw=False, **options):
        options = {"model": trained_pair.target, "draft": trained_pair.draft, "device": "cpu", "max_batch": 4} | options
        prompts = trained_prompts(prompts) if isinstance(prompts, int) else prompts
        with Engine(**options, speculation="chain") as engine:
            return diagnose(engine, prompts, params, thinking=thinking, raw=raw, reference=SUITED)

    return run


@pytest.fixture
def command(cli, trained_pair, tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(trained_prompts(5)))

    def run(*more, draft=trained_pair.draft):
        flags = "--prompts", tmp_path / "prompts.txt", "--max-tokens", 24, "--device", "cpu"
        return cli("doctor", "--model", trained_pair.target, "--draft", draft, *flags, *more)

    return run


def found(diagnosis):
    return {finding.name: finding.cause for finding in diagnosis.findings if finding.cause}


def copy_with(folder, to, change):
    shutil.copytree(folder, to)
    tensors = load_file(to / "model.safetensors")
    change(tensors)
    save_file(tensors, to / "model.safetensors", {"format": "pt"})
    return to


@pytest.mark.parametrize(("device", "dtype"), PLACES)
def test_a_sound_pair_raises_no_alarm(doctor, device, dtype):
    diagnosis = doctor(device=device, dtype=dtype)
    assert (found(diagnosis), diagnosis.cause, diagnosis.passed) == ({}, None, True)
    assert {"text", "rescoring", "slot reuse", "padding", "taps", "floor"} <= {f.name for f in diagnosis.findings}


def test_fp8_kv_is_rounding_and_does_not_hide_a_fault(doctor, monkeypatch):
    cache = KvCacheConfig(dtype="fp8")
    assert found(doctor(3, kv_cache=cache)) == {}
    faults.send_padding_to_slot_zero(monkeypatch)
    assert found(doctor(3, kv_cache=cache))["padding"] == "engine"


def test_stops_sampling_later_turns_and_a_smaller_block_replay_exactly(doctor):
    first, second, *_ = trained_prompts(4)
    talks = [PromptRecord(text, ({"role": "user", "content": text},), (second,)) for text in (first, second)]
    params = SamplingParams(max_tokens=14, temperature=0.7, stop="kl", stop_token_ids=[9])
    diagnosis = doctor(talks, params, block_size=3, max_prefill_tokens=5)
    steps = sum(len(request.emitted) for request in diagnosis.run.requests)
    assert diagnosis.passed
    assert f" 0 of {steps} steps differ" in next(f.evidence for f in diagnosis.findings if f.name == "rescoring")


@pytest.mark.parametrize(("device", "dtype"), PLACES)
@pytest.mark.parametrize(
    ("plant", "probes", "advice"),
    [
        (faults.send_padding_to_slot_zero, ["padding"], "padding disturbs real requests"),
        (faults.keep_the_last_context, ["slot reuse"], "keeps state from its last request"),
        (faults.shift_the_taps, ["alone", "slot reuse", "padding"], "as if its taps were [0, 1]"),
    ],
)
def test_planted_faults_are_the_engines(doctor, monkeypatch, plant, probes, advice, device, dtype):
    plant(monkeypatch)
    diagnosis = doctor(device=device, dtype=dtype)
    # A stale length reaches storage that nothing has written, which may hold NaN. The prefix probe reuses a slot.
    maybe = dict.fromkeys(["finite", "prefix"] if "slot reuse" in probes else ["finite"], "engine")
    assert maybe | found(diagnosis) == maybe | dict.fromkeys(["rescoring", *probes], "engine")
    assert not diagnosis.passed
    assert [advice in finding.advice for finding in diagnosis.findings if finding.advice] == [True]


def with_drafter(**keys):
    return lambda pair, folder: tiny.TinyPair(pair.target, tiny.write_drafter(folder, pair.target, **keys))


KINDS = {
    "dflash 2": with_drafter(**DFLASH2),
    "reduced vocabulary": lambda pair, folder: converted(pair, folder, kept=[1, 3, 4]),
    "experts": lambda pair, folder: families.write_pair(folder, "qwen3_moe"),
    "windows": with_drafter(**MIXED),
    "recurrent": lambda pair, folder: families.write_pair(folder, "qwen3_5"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_pair_replays_exactly(pair, tmp_path, kind):
    engine = KINDS[kind](pair, tmp_path).engine(speculation="chain")
    evidence = Evidence(engine.pair, engine.block_size)
    for number, out in enumerate(engine.generate(tiny.random_prompts([13, 30, 4, 9]), PARAMS)):
        evidence.add(Case(str(number), out.prompt_token_ids, out.token_ids, out.emitted), greedy=True)
    assert evidence.rescored.before > evidence.rescored.steps
    assert (evidence.rescored.unequal, evidence.steps.count, evidence.tokens.count) == (0, 0, 0)


def test_padding_is_exercised_even_if_the_users_batch_has_none(doctor, monkeypatch):
    faults.send_padding_to_slot_zero(monkeypatch)
    assert found(doctor(1, max_batch=1)) == {"padding": "engine"}


def test_text_that_is_not_the_targets_own_is_reported_with_its_margin(doctor, monkeypatch):
    advance = PagedCache.advance

    def corrupt(self, slots, counts):
        advance(self, slots, counts)
        if type(self) is PagedCache:
            self.pool[:, 1].neg_()

    monkeypatch.setattr(PagedCache, "advance", corrupt)
    diagnosis = doctor(3)
    assert found(diagnosis)["text"] == "engine"
    assert "not the target's own; the widest logit margin is" in str(diagnosis)


@pytest.mark.parametrize("taps", [[0, 1], [2, 3], [1, 3]])
def test_shifted_taps_in_the_config_are_the_checkpoints(doctor, trained_pair, tmp_path, taps):
    draft = shutil.copytree(trained_pair.draft, tmp_path / "draft")
    tiny.edit_config(draft, dflash_config={"target_layer_ids": taps, "mask_token_id": 0})
    diagnosis = doctor(12, draft=draft)
    assert found(diagnosis) == {"taps": "checkpoint"}
    assert f"Set target_layer_ids to {list(TAPS)}" in str(diagnosis)


@pytest.mark.parametrize(("prompts", "tokens"), [(4, 2), (20, 3)])
def test_short_answers_are_not_held_against_the_drafter(doctor, prompts, tokens):
    diagnosis = doctor(prompts, replace(PARAMS, max_tokens=tokens))
    assert found(diagnosis) == {}
    assert diagnosis.findings[-1].evidence.startswith("not judged")
    assert "diagnosis: inconclusive" in str(diagnosis)


def test_a_lead_with_too_little_text_is_followed_up_or_left_open(doctor, trained_pair, tmp_path, monkeypatch):
    draft = shutil.copytree(trained_pair.draft, tmp_path / "draft")
    tiny.edit_config(draft, dflash_config={"target_layer_ids": [0, 1], "mask_token_id": 0})
    short = replace(PARAMS, max_tokens=16)
    assert found(doctor(2, short, draft=draft)) == {"taps": "checkpoint"}
    monkeypatch.setattr("dflash.eval.doctor.more_text.TRIAL_ANCHORS", 0)
    diagnosis = doctor(2, short, draft=draft)
    assert (diagnosis.passed, "nothing found" in str(diagnosis)) == (True, False)
    assert next(finding for finding in diagnosis.findings if finding.name == "taps").inconclusive


def test_a_drafter_that_is_never_right_is_the_checkpoints(doctor, trained_pair, tmp_path):
    draft = copy_with(trained_pair.draft, tmp_path / "draft", lambda tensors: tensors["norm.weight"].neg_())
    assert found(doctor(3, replace(PARAMS, max_tokens=16), draft=draft)) == {"floor": "checkpoint"}


@pytest.mark.parametrize(("option", "role", "name"), [("draft", "drafter", "fc"), ("model", "target", "norm")])
def test_nan_in_the_weights_is_the_checkpoints(doctor, trained_pair, tmp_path, option, role, name):
    def spoil(tensors):
        tensors[f"{'model.' if role == 'target' else ''}{name}.weight"][0] = torch.nan

    folder = trained_pair.target if role == "target" else trained_pair.draft
    diagnosis = doctor(2, **{option: copy_with(folder, tmp_path / role, spoil)})
    assert found(diagnosis) == {"finite": "checkpoint"}
    assert f"The {role} has weights that are not finite ({name}.weight)" in str(diagnosis)


def test_nan_that_only_the_cache_holds_is_the_engines(doctor, monkeypatch):
    observe = DFlashProposer.observe

    def spoil(self, batch, tokens, features, counts):
        observe(self, batch, tokens, features * torch.nan, counts)

    monkeypatch.setattr(DFlashProposer, "observe", spoil)
    causes = found(doctor(2))
    assert (causes["finite"], set(causes.values())) == ("engine", {"engine"})


@pytest.mark.parametrize(
    ("name", "setting", "advice"),
    [
        ("template", {"raw": True}, "Leave out --raw"),
        ("thinking", {"thinking": False}, "Pass --thinking"),
        ("sampling", {"params": replace(PARAMS, temperature=4)}, "Lower the temperature"),
        ("prompts", {"prompts": ["é" * length for length in range(3, 9)]}, "These prompts are not English"),
    ],
)
def test_an_unsuited_workload_is_named_and_passes(doctor, name, setting, advice):
    diagnosis = doctor(**{"prompts": 12} | setting)
    assert (found(diagnosis)[name], diagnosis.cause, diagnosis.passed) == ("workload", "workload", True)
    assert advice in str(diagnosis)


def test_a_context_that_is_too_long_is_found_by_shortening_it(doctor, monkeypatch):
    """The drafter here is sound up to position 64 and says nothing of use past it, live and replayed alike."""
    forward = Drafter.forward

    def short_sighted(self, embeddings, positions, *rest):
        return forward(self, embeddings, positions, *rest) * (positions[:, None] < 64)

    monkeypatch.setattr(Drafter, "forward", short_sighted)
    monkeypatch.setattr(evidence, "WINDOW", 32)
    monkeypatch.setattr("dflash.eval.doctor.replay._STRETCH", 16)
    assert found(doctor(4, replace(PARAMS, max_tokens=100)))["length"] == "workload"


def test_weak_languages_and_categories_are_told_from_chance():
    def requests(category, prompt, counts):
        return [RequestResult(f"{category}{n}", [], [n] * 9, "stop", category=category, prompt=prompt) for n in counts]

    usual = requests("chat", "Why?", [4, 5, 4, 5, 4, 5])
    weak = list(workload_checks._weak_groups(usual + requests("zh", "为什么", [1, 2, 1, 2, 1, 2])))
    assert [(finding.name, finding.cause) for finding in weak] == [("language", "workload"), ("category", "workload")]
    assert weak[1].evidence == "1.50 on zh; 3.00 on all"
    assert [finding.cause for finding in workload_checks._weak_groups(usual + requests("zh", "为什么", [1, 6]))] == [
        None
    ]


def test_a_drafter_and_text_rounded_to_bfloat16_agree_with_float32(trained_pair):
    """More than a GPU's kernels differ from the replay's: here the weights are rounded too."""
    options = {"draft": trained_pair.draft, "device": "cpu", "speculation": "chain"}
    talks = [[{"role": "user", "content": text}] for text in trained_prompts(48)]
    answers = Engine(trained_pair.target, **options).chat(talks, PARAMS)
    evidence = Evidence(Engine(trained_pair.target, dtype="bfloat16", **options).pair, 6)
    for number, out in enumerate(answers):
        evidence.add(Case(str(number), out.prompt_token_ids, out.token_ids, out.emitted), greedy=True)
    assert evidence.rescored.unequal
    assert not evidence.diverges
    assert not evidence.tokens.conclusive


@pytest.mark.parametrize(
    ("exact", "counts", "conclusive"),
    [(True, [1], True), (False, [2], False), (False, [5], True), (False, [1] * 9, False), (False, [1] * 10, True)],
)
def test_how_many_contradictions_in_a_thousand_steps_are_a_fault(exact, counts, conclusive):
    evidence = Contradictions(exact)
    for number, count in enumerate(counts + [0] * (20 - len(counts))):
        evidence.add(str(number), [True] * count + [False] * (50 - count))
    assert evidence.conclusive == conclusive


def test_the_command_takes_a_gates_file_and_writes_the_run(command, tmp_path):
    gate = {"min_acceptance": 9, "baseline": "absent.json", "block_size": 4, "out": "run.json", "report": "run.html"}
    (tmp_path / "gate.yaml").write_text(json.dumps(gate))
    code, out, _ = command("--config", tmp_path / "gate.yaml")
    assert (code, out.splitlines()[-1]) == (0, "diagnosis: nothing found")
    assert load_run(tmp_path / "run.json").settings["block_size"] == 4
    assert "Acceptance report" in (tmp_path / "run.html").read_text()


def test_the_command_exits_with_1_on_a_fault(command, trained_pair, tmp_path, monkeypatch):
    draft = copy_with(trained_pair.draft, tmp_path / "draft", lambda tensors: tensors.pop("fc.weight"))
    code, out, _ = command(draft=draft)
    assert code == 1
    assert "fc.weight" in out
    assert "diagnosis: the checkpoint does not fit" in out
    faults.keep_the_last_context(monkeypatch)
    code, out, _ = command()
    assert code == 1
    assert "diagnosis: engine fault" in out


def test_bad_input_is_no_diagnosis(command, trained_pair, tmp_path):
    for outcome, message in (
        (command(draft=tmp_path / "absent"), "no such folder"),
        (command(draft=tmp_path), "has no config.json"),
        (command("--speculation", "auto"), "--speculation chain"),
        (command("--max-tokens", 1), "raise max_tokens"),
        (command("--reference", tmp_path / "absent.txt"), "absent.txt cannot be read"),
    ):
        assert outcome[0] == 2
        assert message in outcome[2]
    with pytest.raises(OptionError, match="there is none"):
        diagnose(Engine(trained_pair.target, draft=None, device="cpu"))
