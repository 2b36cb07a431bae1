"""`dflash bench`: its arithmetic and its output. No test here depends on how fast the machine is."""

import json
from itertools import count
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch

from dflash import Engine
from dflash.bench import limits, shapes, steps
from dflash.models.drafters.dflash import Drafter
from dflash.models.loading.checkpoint import random_weights
from dflash.models.pair import Pair
from dflash.models.target import Target
from dflash.models.tokenizer import Tokenizer
from dflash.ops.attention import Mask
from tests.support.families import write_family

# The tiny pair, in float32. A target layer: q 64, k 32 and v 32 from 32; o 32 from 64; three of 48 by 32.
TARGET_BYTES = 4 * (3 * (128 * 32 + 32 * 64 + 3 * 48 * 32) + 6 * 32)
# A draft layer: q 32, k 16 and v 16 from 32; o 32 from 32; three of 40 by 32. Then k and v again, `fc` and the head.
DRAFT_BYTES = 4 * (2 * (64 * 32 + 32 * 32 + 3 * 40 * 32 + 32 * 32) + 32 * 64 + 6 * 32)
TARGET_KV, DRAFT_KV = 4 * 3 * 2 * 32, 4 * 2 * 2 * 16


@pytest.fixture
def bench(cli, pair, monkeypatch, tmp_path):
    """On a machine that reads 1 MB a second. Returns the exit code, stdout, stderr and the file's results."""
    monkeypatch.setattr(steps, "read_bandwidth", lambda device: 1e6)
    file = tmp_path / "bench.json"

    def run(*flags, models=pair.flags):
        outcome = cli("bench", *models, "--context", 10, "--steps", 3, "--json", file, *flags)
        return *outcome, json.loads(file.read_text())["results"] if file.exists() else None

    return run


@pytest.mark.parametrize(
    ("name", "gigabytes", "target_size", "draft_size"),
    [("qwen3-4b", 9.95, 4_022_468_096, 537_427_200), ("qwen3-8b", 18.56, 8_190_735_360, 1_048_626_432)],
)
def test_published_shapes(name, gigabytes, target_size, draft_size):
    spec = shapes.shape_spec(name)
    with torch.device("meta"):
        pair = Pair(Target(spec.target).bfloat16(), Drafter(spec.draft).bfloat16(), Tokenizer())
    assert sum(weight.numel() for weight in pair.target.parameters()) == target_size
    assert sum(weight.numel() for weight in pair.drafter.parameters()) == draft_size
    assert round(sum(weight.nbytes for weight in limits.step_weights(pair)) / 1e9, 2) == gigabytes
    assert limits.cache_bytes(pair, 1) == (144 + 20) * 1024


def test_the_hybrid_shape():
    spec = shapes.shape_spec("qwen3.5-4b")
    with torch.device("meta"):
        pair = Pair(Target(spec.target).bfloat16(), Drafter(spec.draft).bfloat16(), Tokenizer())
    assert sum(weight.numel() for weight in pair.target.parameters()) == 4_205_751_296
    assert sum(weight.numel() for weight in pair.drafter.parameters()) == 634_425_856
    state = limits.cache_bytes(pair, 0)
    assert state == 24 * 2 * (32 * 128 * 128 + 3 * 8192)  # a step reads the upper 16 bits of each matrix
    assert limits.cache_bytes(pair, 5000) - state == ((32 + 4) * 5000 + 20 * 4096) * 1024


def test_the_shape_with_experts():
    spec = shapes.shape_spec("qwen3-30b-a3b")
    with torch.device("meta"):
        target = Target(spec.target)
    assert sum(weight.numel() for weight in target.parameters()) == 30_532_122_624


@pytest.mark.parametrize(
    ("name", "sizes"),
    [("qwen3.8-27b", [26_895_998_464, 1_924_404_480]), ("qwen3.6-35b-a3b", [34_660_610_688, 526_251_520])],
)
def test_the_shapes_with_dflash_2(name, sizes):
    spec = shapes.shape_spec(name)
    assert [sum(weight.numel() for weight in model.parameters()) for model in spec.on_meta()] == sizes
    assert (spec.draft.block_size, set(spec.draft.masks)) == (8, {Mask(False, window=2048)})


def test_the_help_names_every_shape(cli):
    words = cli("bench", "--help")[1].replace(",", " ").replace(". ", " ").replace(".\n", " ").split()
    assert set(shapes.SHAPE_NAMES) <= set(words)


def narrow_spec(monkeypatch, name):
    """Two layers of a published shape, at a small width."""
    target, draft = shapes.shape_configs(name)
    widths = {"hidden_size": 256, "intermediate_size": 128, "vocab_size": 4000, "num_attention_heads": 8}
    target |= {"num_hidden_layers": 2, "moe_intermediate_size": 8, "full_attention_interval": 2}
    target |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
    draft["dflash_config"] = draft["dflash_config"] | {"mask_token_id": 5, "target_layer_ids": [0]}
    monkeypatch.setitem(shapes._SHAPES, "narrow", (target, draft, widths))
    return shapes.shape_spec("narrow")


@pytest.mark.parametrize("name", ["qwen3-30b-a3b", "qwen3.6-35b-a3b"])
def test_a_shape_touches_as_many_experts_as_uniform_choices(bench, monkeypatch, name):
    experts = narrow_spec(monkeypatch, name).target.experts
    (result,) = bench("--shape", "narrow", "--batch", 2, models=["--device", "cpu"])[3]
    uniform = experts.count * (1 - (1 - experts.top / experts.count) ** (2 * result["rows"]))
    assert result["experts_touched"] == pytest.approx(uniform, rel=0.06)


@pytest.mark.parametrize(("quantization", "bytes_each"), [("fp8", 1.01), ("int4", 0.5 + 8 / 128), ("nvfp4", 0.57)])
def test_a_quantised_shape_has_a_lower_floor(bench, monkeypatch, quantization, bytes_each):
    narrow_spec(monkeypatch, "qwen3-4b")
    _, out, _, (result,) = bench(
        "--shape", "narrow", "--quantization", quantization, "--no-draft", models=["--device", "cpu"]
    )
    layers, head, kv = 2 * 256 * (4 * 1024 + 3 * 128), 4 * 256 * 4000, 4 * 10 * 2 * 2 * 1024
    assert f"random weights, {quantization};" in out
    assert result["floor_ms"] * 1e3 - head - kv == pytest.approx(layers * bytes_each, rel=0.03)


def test_quantised_experts_are_routed_evenly_and_4_bits_need_a_shape(bench, monkeypatch):
    narrow_spec(monkeypatch, "qwen3-30b-a3b")
    (result,) = bench("--shape", "narrow", "--quantization", "fp8", "--block-size", 4, models=["--device", "cpu"])[3]
    assert result["experts_touched"] == pytest.approx(128 * (1 - (1 - 8 / 128) ** 4), rel=0.1)
    assert "--quantization int4 needs --shape" in bench("--quantization", "int4")[2]


def test_a_dense_shape_keeps_its_plain_random_weights(monkeypatch):
    spec, cpu = narrow_spec(monkeypatch, "qwen3-4b"), torch.device("cpu")
    pair = spec.build(torch.float32, cpu)
    for built, empty, seed in zip((pair.target, pair.drafter), spec.on_meta(), (1, 0), strict=True):
        plain = random_weights(empty, torch.float32, cpu, seed)
        torch.testing.assert_close(built.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_the_floor_counts_the_experts_touched_and_the_recurrent_state(bench, tmp_path):
    models = ["--model", write_family(tmp_path / "target", "qwen3_5_moe"), "--no-draft", "--device", "cpu"]
    _, out, _, (one, many) = bench("--batch", "1,4", models=models)
    assert one["experts_touched"] == 2 < many["experts_touched"] <= 5
    # Two recurrent layers, one with attention, three routers with shared experts, and the head.
    always = 4 * 32 * (2 * (68 + 16) + (192 + 64) + 3 * (6 + 3 * 24) + 6)
    expert, state, kv = 4 * 3 * 16 * 32, 4 * 2 * (2 * 8 * 16 + 3 * 48), 4 * 2 * 32
    for r in (one, many):
        floor = always + 3 * r["experts_touched"] * expert + r["batch"] * (state + 10 * kv)
        assert r["floor_ms"] == pytest.approx(floor / 1e3, rel=5e-3)
    assert one["recurrent_bytes"] == state + 4 * 2 * (32 * (32 + 2) + (48 + 32 + 2))
    assert out.splitlines()[1].endswith("experts touched  recurrent MiB")


def test_the_floor_and_the_table(bench):
    code, out, err, results = bench("--batch", "1,3", "--context", 40)
    assert (code, err) == (0, "")
    assert [(r["batch"], r["context"], r["rows"]) for r in results] == [(1, 10, 4), (3, 10, 4), (1, 40, 4), (3, 40, 4)]
    for r, line in zip(results, out.splitlines()[2:], strict=True):
        floor = (TARGET_BYTES + DRAFT_BYTES + r["batch"] * r["context"] * (TARGET_KV + DRAFT_KV)) / 1e3
        assert r["floor_ms"] == pytest.approx(floor)
        assert line.split()[2:5] == [f"{figure:.2f}" for figure in (r["step_ms"], floor, r["step_ms"] / floor)]


def test_a_tree_and_the_first_token(bench):
    alone, together = bench("--tree-size", 20, "--batch", "1,2")[3]
    assert (alone["rows"], together["first_token_ms"]) == (20, None)
    assert alone["first_token_ms"] > 0


def test_the_plot_has_a_line_for_each_context(bench, tmp_path):
    assert bench("--batch", "1,2", "--context", 40, "--plot", tmp_path / "steps.svg")[0] == 0
    labels = set(ElementTree.parse(tmp_path / "steps.svg").getroot().itertext())
    assert {"step, 10 tokens of context", "step, 40 tokens of context"} <= labels
    code, _, err, _ = bench("--plot", tmp_path / "steps.txt")
    assert (code, ".svg" in err) == (2, True)


def test_the_floor_of_plain_decoding(bench, pair):
    (result,) = bench("--no-draft", models=["--model", pair.target, "--device", "cpu"])[3]
    assert (result["rows"], result["floor_ms"]) == (1, pytest.approx((TARGET_BYTES + 10 * TARGET_KV) / 1e3))


def test_only_decode_steps_of_the_full_batch_are_timed(bench, monkeypatch):
    """On this clock a call lasts 1 ms for each request that it gives tokens to."""
    clock, step = SimpleNamespace(now=0.0), Engine.step

    def timed(engine):
        pieces = step(engine)
        clock.now += len(pieces) / 1e3
        return pieces

    monkeypatch.setattr(Engine, "step", timed)
    monkeypatch.setattr(steps, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    (result,) = bench("--batch", 5, "--max-prefill-tokens", 4)[3]
    assert (result["step_ms"], result["step_ms_p90"]) == pytest.approx((5, 5))


def test_no_request_ends_while_long_prompts_are_prefilled(bench, byte_pair):
    flags = "--no-draft", "--batch", 4, "--max-prefill-tokens", 512, "--context", 900
    code, _, err, results = bench(*flags, models=["--model", byte_pair.target, "--device", "cpu"])
    assert (code, err, results[-1]["context"]) == (0, "", 900)


def test_penalties_reach_the_timed_requests(bench, monkeypatch):
    seen, add = [], Engine.add
    monkeypatch.setattr(Engine, "add", lambda engine, *request: seen.append(request[1]) or add(engine, *request))
    assert bench("--batch", 2, "--presence-penalty", 1.5)[0] == 0
    assert [params.presence_penalty for params in seen] == [1.5, 1.5]


def test_bandwidth_is_bytes_over_seconds(monkeypatch):
    monkeypatch.setitem(limits._PROBE_BYTES, "cpu", 4000)
    monkeypatch.setattr(limits, "time", SimpleNamespace(perf_counter=count(step=0.5).__next__))
    assert limits.read_bandwidth(torch.device("cpu")) == 8000


def test_a_shape_has_random_weights(bench, monkeypatch):
    narrow = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 8, "head_dim": 2}
    monkeypatch.setitem(shapes._SHAPES, "narrow", (*shapes._SHAPES["qwen3-4b"][:2], narrow))
    code, out, _, (result,) = bench("--shape", "narrow", "--steps", 1, models=["--device", "cpu"])
    assert (code, result["rows"]) == (0, 16)
    assert out.startswith("narrow shape, random weights")
    assert "tokens/s" not in out


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--shape", "qwen3-4b"], "--model and --draft cannot go with it"),
        (["--batch", "1,0"], "batch must be"),
        (["--steps", "0"], "steps must be"),
        (["--context", "250"], "a context of 250 and 3 steps need 294 positions, and the target has 256"),
        (["--max-seq-len", "12"], "max_seq_len"),
        (["--json", "."], "is a folder"),
    ],
)
def test_bad_input_is_refused_before_any_timing(bench, flags, words):
    code, out, err, results = bench(*flags)
    assert (code, out, results) == (2, "", None)
    assert words in err


def test_an_unknown_shape_and_no_batches(bench, tmp_path):
    for shape in ("qwen3-5b", ""):
        assert "shape must be one of qwen3-4b, qwen3-8b" in bench("--shape", shape, models=[])[2]
    (tmp_path / "c.yaml").write_text("batch: []")
    assert "at least one batch" in bench("--config", tmp_path / "c.yaml")[2]


def test_the_figures_so_far_survive_a_later_failure(bench):
    code, _, err, results = bench("--batch", "1,8", "--max-bytes", 100_000)
    assert (code, [result["batch"] for result in results]) == (2, [1])
    assert "max_bytes" in err
