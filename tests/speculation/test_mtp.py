"""The target's own MTP head as a proposer."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from dflash import CheckpointError, Engine, KvCacheConfig, OptionError, SamplingParams
from dflash.bench import shapes, steps
from dflash.config import EngineOptions
from dflash.engine.footprint import footprint
from dflash.eval import evaluate
from dflash.eval.doctor import diagnose
from dflash.models.loading.checkpoint import stored_tensors
from dflash.models.quant.linear import QuantLinear
from dflash.models.views import run_mtp_head, run_target
from dflash.ops.quant_weight import QuantWeight
from dflash.speculation.mtp import MtpProposer
from tests.support import quantised, tiny
from tests.support.hazards import assert_like_solo_runs
from tests.support.hub import mock_hub
from tests.support.mtp import reference_logits, write_mtp_pair
from tests.support.oracles import plain, traces
from tests.support.ranks import results
from tests.support.scripted import ScriptedPolicy

(PROMPT,), PARAMS = tiny.random_prompts([11]), SamplingParams(max_tokens=8)
PAGES = KvCacheConfig(page_size=4, kernel_page_size=2)
WEIGHTS = "model.safetensors"


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return write_mtp_pair(
        tmp_path_factory.mktemp("dense"), "qwen3_5_text", num_hidden_layers=2, layer_types=["full_attention"] * 2
    )


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    return write_mtp_pair(tmp_path_factory.mktemp("experts"), "qwen3_5_moe")


@pytest.fixture
def spare(dense, tmp_path):
    return tiny.TinyPair(shutil.copytree(dense.target, tmp_path / "target"), "mtp")


def record(monkeypatch, method):
    returned, real = [], getattr(MtpProposer, method)
    monkeypatch.setattr(MtpProposer, method, lambda *arguments: returned.append(real(*arguments)) or returned[-1])
    return returned


def error_of(engine, target, prompt, passes):
    """Runs a prompt, and returns the distance of its last step's draft logits from the reference."""
    passes.clear()
    (out,) = engine.generate([prompt], PARAMS)
    assert out.token_ids == plain(target, prompt, 8)
    end = sum(out.drafted)
    logits = engine.pair.target.logits(torch.cat(passes[end - out.drafted[-1] : end]))
    text = prompt + out.token_ids[: 1 + sum(out.emitted[:-1])]
    return float((logits - reference_logits(target, text, logits.argmax(-1).tolist()[:-1])).abs().max())


@pytest.mark.parametrize("kind", ["dense", "experts"])
def test_the_logits_equal_the_formulas_also_after_a_cached_prefix(request, monkeypatch, kind):
    pair, passes = request.getfixturevalue(kind), record(monkeypatch, "run_head")
    engine = pair.engine(max_batch=1, block_size=4, max_prefill_tokens=5, kv_cache=PAGES)
    for prompt in (PROMPT, [*PROMPT[:8], (PROMPT[8] + 1) % 6], PROMPT[:1]):
        assert error_of(engine, pair.target, prompt, passes) < 2e-4
    assert engine.stats().prefix_hit_tokens == 8
    engine.core.runner.step.proposer.page_states.zero_()
    assert error_of(engine, pair.target, PROMPT, passes) > 1e-2


def test_its_cache_keeps_up_while_speculation_is_off(dense, monkeypatch):
    options = {"speculation": "auto", "lookup": False, "block_size": 4, "kv_cache": PAGES, "max_batch": 1}
    engine = dense.engine(policy=ScriptedPolicy([0] * 5 + [2] * 9), **options)
    assert error_of(engine, dense.target, PROMPT, record(monkeypatch, "run_head")) < 2e-4


def test_a_trees_rows_have_the_scores_of_their_paths(dense, monkeypatch):
    proposals = record(monkeypatch, "propose")
    engine = dense.engine(max_batch=1, speculation="tree", block_size=4, tree_size=10)
    (out,) = engine.generate([PROMPT], PARAMS)
    text, tree = PROMPT + out.token_ids[: 1 + sum(out.emitted[:-1])], proposals[len(out.emitted) - 1].tree
    paths = [[token for token in path[1:] if token >= 0] for path in tree.paths().tolist()[1:]]
    wanted = [
        reference_logits(dense.target, text, path[:-1]).log_softmax(-1)[range(len(path)), path].sum() for path in paths
    ]
    torch.testing.assert_close(tree.scores[0, 1:], torch.stack(wanted), atol=2e-4, rtol=0)
    assert wanted == sorted(wanted, reverse=True)
    assert tree.depths[0, 1:].tolist() == [*map(len, paths)]
    assert len({tuple(path[:-1]) for path in paths if len(path) > 1}) > 2


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("kind", "options"),
    [("dense", {"draft_quantization": "fp8"}), ("experts", {"speculation": "tree", "tree_size": 6, "lookup": True})],
    ids=["dense fp8 chain", "hybrid tree with lookup"],
)
def test_each_request_is_as_it_is_alone(request, device, kind, options):
    assert_like_solo_runs(request.getfixturevalue(kind), device=device, block_size=3, **options)


@pytest.mark.parametrize("speculation", ["chain", "tree"])
def test_logits_that_are_not_finite_are_counted(dense, speculation):
    engine = dense.engine(speculation=speculation, block_size=3)
    engine.pair.drafter.norm.weight[3] = torch.nan
    (out,) = engine.generate([PROMPT], PARAMS)
    assert (out.token_ids, out.nonfinite_drafts) == (plain(dense.target, PROMPT, 8), len(out.emitted))


def draft_states(pair, **options):
    with pytest.MonkeyPatch.context() as patch:
        passes = record(patch, "run_head")
        pair.engine(block_size=3, **options).generate([PROMPT], SamplingParams(max_tokens=4))
    return torch.cat(passes)


def on_ranks(rank, pair):
    return [draft_states(pair, **{split: 2}) for split in ("tensor_parallel", "context_parallel")]


def test_ranks_draft_as_one_process_does(experts):
    for states in results(2, on_ranks, experts):
        torch.testing.assert_close(states, [draft_states(experts)] * 2, atol=2e-4, rtol=0)


@pytest.mark.parametrize("kind", ["dense", "experts"])
def test_a_quantised_head_stays_quantised(request, tmp_path, kind):
    written = quantised.write(tmp_path, request.getfixturevalue(kind).target, quantised.block_fp8(8), r"mtp.*_proj$")
    small, large = (tiny.TinyPair(target, "mtp") for target in written)
    torch.testing.assert_close(draft_states(small), draft_states(large), atol=2e-4, rtol=0)
    held = [module for module in small.engine().pair.drafter.modules() if isinstance(module, QuantWeight)]
    assert len(held) == (4 if kind == "dense" else 6)


@pytest.mark.parametrize("kind", ["dense", "experts"])
def test_the_plan_counts_its_weights_their_copy_and_the_pages_states(request, kind):
    engine = request.getfixturevalue(kind).engine(draft_quantization="fp8", kv_cache=PAGES)
    size, proposer = footprint(engine.options), engine.core.runner.step.proposer
    copies = [m for model in (proposer.head, proposer.target) for m in model.modules() if isinstance(m, QuantLinear)]
    assert size.drafter_bytes == sum(weight.nbytes for weight in engine.pair.drafter.parameters())
    assert size.config.proposer.extra_bytes == sum(copy.weight.values.nbytes for copy in copies)
    assert engine.stats().pools[1].bytes == proposer.context.pool.nbytes + proposer.page_states.nbytes


def test_the_bench_counts_a_pass_of_the_head_for_each_draft(experts, monkeypatch):
    monkeypatch.setattr(steps, "read_bandwidth", lambda device: 1e3)  # a byte in each millisecond
    options = [EngineOptions(experts.target, "mtp", "cpu", block_size=size) for size in (2, 3)]
    short, long = (next(steps.time_steps(own, contexts=[8], steps=1)) for own in options)
    matrices = 64 * 32 + 256 * 32 + (5 + 1) * 32 + 3 * (2 * 16 + 24) * 32 + 6 * 32  # fc, attention, router, MLPs, head
    touched = (long.experts_touched - short.experts_touched) * 3 * 3 * 16 * 32
    assert long.floor_ms - short.floor_ms == pytest.approx(4 * (matrices + 8 * 2 * 32 + touched))


def test_a_published_shape_can_be_timed_with_its_head(dense, monkeypatch, cli):
    monkeypatch.setattr(steps, "read_bandwidth", lambda device: 1e9)
    monkeypatch.setattr(shapes, "shape_configs", lambda name: (tiny.read_config(dense.target), {}))
    code, out, _ = cli(
        "bench", "--shape", "qwen3.5-4b", "--draft", "mtp", "--device", "cpu", "--context", 4, "--steps", 1
    )
    assert (code, "8 rows a request" in out) == (0, True)


def test_a_trained_head_accepts_above_2(tmp_path):
    spare = write_mtp_pair(tmp_path, num_hidden_layers=2)
    tensors = load_file(spare.target / WEIGHTS)  # with its mixers at full strength, a random target writes noise
    calm = {
        name: x / 24 if name.endswith(("o_proj.weight", "out_proj.weight")) else x + 0 for name, x in tensors.items()
    }
    save_file(calm, spare.target / WEIGHTS)
    engine, params = spare.engine(max_batch=32, block_size=4), SamplingParams(max_tokens=16)
    before = engine.generate(tiny.random_prompts([4] * 32), params)
    head, target = engine.pair.drafter.requires_grad_(), engine.pair.target
    texts, anchors = torch.tensor([out.prompt_token_ids + out.token_ids for out in before]), torch.arange(4, 17, 3)
    states, labels = run_target(target, texts)[0], texts[:, anchors[:, None] + torch.arange(1, 4)].flatten()
    optimizer = torch.optim.Adam(head.parameters(), 1e-2, fused=True)
    for _ in range(20):
        hidden = run_mtp_head(head, target, texts, states, anchors.expand(32, -1), 4)[:, :, 1:]
        optimizer.zero_grad()
        F.cross_entropy(target.logits(hidden.flatten(0, 2)), labels).backward()
        optimizer.step()
    save_file(calm | {name: x.clone() for name, x in stored_tensors(head).items()}, spare.target / WEIGHTS)
    after = spare.engine(block_size=4).generate(tiny.random_prompts([7] * 8, seed=1), params)
    untrained, trained = (15 * len(outs) / sum(len(out.emitted) for out in outs) for outs in (before, after))
    assert untrained < 1.5 < 2 < trained
    assert len({tuple(out.token_ids) for out in after}) > 4


def test_a_run_names_it_and_the_doctor_replays_it(dense, monkeypatch):
    engine, texts = dense.engine(block_size=3), ["abcdeffedcba", "beef"]
    diagnosis = diagnose(engine, texts, PARAMS, reference=["beef"])
    assert "; 0 of " in next(finding.evidence for finding in diagnosis.findings if finding.name == "rescoring")
    assert not any(finding.cause == "engine" for finding in diagnosis.findings)
    assert diagnosis.run.settings["draft"] == evaluate(engine, texts[1:], PARAMS).settings["model"] | {"name": "mtp"}
    last_states = MtpProposer._last_states
    monkeypatch.setattr(MtpProposer, "_last_states", lambda self, slots: -last_states(self, slots))
    assert diagnose(engine, texts, PARAMS).cause == "engine"


def drop_head(target, into=None):
    """Takes the head out of the weights. With `into`, it goes to that file, which only an index names."""
    tensors = {name: x.clone() for name, x in load_file(target / WEIGHTS).items()}
    files = {name: into if name.startswith("mtp.") else WEIGHTS for name in tensors}
    for file in filter(None, set(files.values())):
        save_file({name: x for name, x in tensors.items() if files[name] == file}, target / file)
    if into:
        (target / f"{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": files}))


def test_auto_takes_the_head_where_the_files_have_one_and_says_so(dense, spare, caplog, cli):
    engine = dense.engine(draft="auto")
    assert traces(engine.generate([PROMPT], PARAMS)) == traces(dense.engine().generate([PROMPT], PARAMS))
    assert [record.message.count("draft='mtp'") for record in caplog.records] == [1]
    for command in ("eval", "check", "doctor"):
        code, _, error = cli(
            command, "--model", dense.target, "--device", "cpu", *["--min-acceptance", 2] * (command == "check")
        )
        assert (code, "no drafter is known" in error, "draft='mtp'" in error) == (2, True, True)
    drop_head(spare.target)
    caplog.clear()
    assert spare.engine(draft="auto").pair.drafter is None
    assert [record.message.count("draft='lookup'") for record in caplog.records] == [1]
    with pytest.raises(CheckpointError, match="has no MTP head"):
        spare.engine()


def test_a_plan_needs_only_the_config_and_a_stray_tensor_is_no_head(spare, cli):
    (spare.target / WEIGHTS).unlink()
    code, out, _ = cli("plan", *spare.flags)
    assert (code, "draft pool" in out) == (0, True)
    with pytest.raises(CheckpointError, match=f"has no {WEIGHTS}"):
        spare.engine()
    save_file({"mtp.fc.weight": torch.ones(2, 2)}, spare.target / WEIGHTS)
    assert footprint(EngineOptions(spare.target, device="cpu")).config.options.draft == "lookup"


@pytest.mark.parametrize("file", [WEIGHTS, "model_mtp.safetensors"])
def test_on_the_hub_it_is_found_before_any_weights_are_fetched(dense, spare, monkeypatch, tmp_path, file):
    if file != WEIGHTS:
        drop_head(spare.target, into=file)
    with mock_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.publish("me/target", spare.target)
        assert footprint(EngineOptions("me/target", device="cpu")).drafter_bytes
        assert not list((tmp_path / "cache").rglob("snapshots/*/*.safetensors"))
        loaded = Engine("me/target", draft="mtp", device="cpu").pair.drafter
    torch.testing.assert_close(loaded.state_dict(), dense.engine().pair.drafter.state_dict())


def test_what_cannot_run_is_named(pair, spare):
    with pytest.raises(CheckpointError, match=r"only Qwen3\.5's family"):
        pair.engine(draft="mtp")
    with pytest.raises(OptionError, match="leave out draft_revision"):
        spare.engine(draft_revision="main")
    for key, value in (("mtp_num_hidden_layers", 2), ("mtp_use_dedicated_embeddings", True)):
        tiny.edit_config(spare.target, **{key: value})
        with pytest.raises(CheckpointError, match=key):
            spare.engine()
        assert spare.engine(draft="auto").pair.drafter is None
