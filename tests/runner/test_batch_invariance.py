from dataclasses import replace
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dflash import Engine, KvCacheConfig, SamplingParams
from dflash.bench.shapes import shape_spec
from dflash.config import EngineOptions
from dflash.engine.resolve import resolve
from dflash.models.loading.checkpoint import in_dtype
from dflash.ops.linear import gated_project, logits, project
from dflash.parallel.mesh import SINGLE
from dflash.request import SamplingNeeds
from dflash.runner.prefill import PrefillInputs, PrefillSize
from dflash.runner.runner import build_step, run_decode, run_prefill
from dflash.runner.transfer import upload
from tests.models.test_drafter import DFLASH2
from tests.support import tiny
from tests.support.families import write_pair
from tests.support.kernels import HALF, assert_near, kernel, noise, torch_form
from tests.support.oracles import assert_idle, drain, preempt, traces

H100 = SimpleNamespace(capability=90, sms=132, shared_bytes=227 * 1024)
# What else may follow the batch: in kernels that sum nothing across it, or that take a GEMM's inputs in one order.
FREE = {
    "_gemm": ["BK"],
    "_merge": ["BH", "num_warps"],
    "_list_pairs": ["BLOCK"],
    "_quantize": ["BG", "num_warps"],
}


@pytest.mark.kernel
@pytest.mark.parametrize("op", [project, gated_project, logits])
def test_gemms_of_many_rows(op):
    given = noise(300, 512, dtype=HALF), (noise(128, 512) / 20).to(HALF), *([] if op is logits else [None])
    whole = kernel(op)(*given, batch_invariant=True)
    if whole.is_cuda:  # the interpreter multiplies with NumPy, whose bits are its own
        for rows in (1, 16, 20, 64, 128):
            assert torch.equal(kernel(op)(given[0][-rows:], *given[1:], batch_invariant=True), whole[..., -rows:, :])
    assert_near(whole.view(-1, *whole.shape[-2:]).sum(0), torch_form(op)(*given).squeeze(0), HALF)


class Sums(TorchDispatchMode):
    """Collects torch's operators that add floats in an order of their own choosing."""

    NAMES = ("mm", "bmm", "addmm", "baddbmm", "_scaled_mm", "sum", "mean", "logsumexp", "cumsum", "linalg_vector_norm")

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket.__name__ in self.NAMES and args[0].is_floating_point():
            self.seen.add(str(operator))
        return operator(*args, **kwargs or {})


def launches_of(spec, monkeypatch, **options):
    """Runs a step and a prefill of two sizes each, on meta tensors as on an H100.

    Returns for each the kernels with the constants that can change a sum, and then what `Sums` saw.
    """
    meta, launches = torch.device("meta"), []

    def record(kernel, *_, grid, warmup, **constants):
        name = kernel.fn.__name__
        free = ("BM", "num_stages", "STAGES", *FREE.get(name, ()))
        launches[-1].add((name, *(item for item in constants.items() if item[0] not in free)))

    monkeypatch.setattr(type(import_module("dflash.ops.kernels.norm").load_partials), "run", record)
    monkeypatch.setattr("dflash.ops.kernels.launch.card_of", lambda device: H100)
    monkeypatch.setattr("dflash.ops.kernels.launch.triton.__version__", "without Hopper's own kernels")
    monkeypatch.setattr("dflash.ops.dispatch.use_kernel", lambda tensor: True)
    monkeypatch.setattr("dflash.models.pair.random_weights", lambda module, dtype, *_: in_dtype(module, dtype))
    monkeypatch.setattr("dflash.models.pair.uses_fp8_cores", lambda dtype, device: True)
    pair = spec.build(torch.bfloat16, meta)
    config = resolve(EngineOptions(max_batch=64, **options), spec.target, spec.draft, pair.dtype, torch.device("cuda"))
    plan, needs = config.cache_planner().plan(2**36), SamplingNeeds(sampled=True, penalties=True, logprobs=True)
    step, _ = build_step(pair, config, plan, SINGLE, 64)
    with torch.no_grad(), Sums() as sums:
        for batch in (1, 64):
            launches.append(set())
            run_decode(step, config.shapes[-1], needs, 4096, upload([64] * batch, meta))
        for size in (PrefillSize(16, 1), PrefillSize(4096, 32)):
            launches.append(set())
            run_prefill(step, needs, 4096, *(upload(values, meta) for values in PrefillInputs.of([], size, 64)))
    return *launches, sums.seen


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("quantization", "speculation", "markov_rank", "deterministic"),
    [(None, "tree", 0, True), ("int4", "chain", 0, True), ("fp8", "tree", 256, True), (None, "chain", 0, False)],
)
def test_nothing_that_shapes_a_sum_follows_the_batch(
    monkeypatch, quantization, speculation, markov_rank, deterministic
):
    """The target is a hybrid with experts, and the drafter a DFlash 2 one or a DSpark one."""
    spec = shape_spec("qwen3.6-35b-a3b", quantization=quantization)
    target = replace(spec.target, layers=2, recurrent=frozenset({0}))
    draft = replace(spec.draft, stack=replace(spec.draft.stack, layers=1), masks=spec.draft.masks[:1], taps=(0,))
    if markov_rank:
        draft = replace(draft, dflash2=None, markov_rank=markov_rank)
    options = {"speculation": speculation, "deterministic": deterministic}
    one, many, short, long, sums = launches_of(replace(spec, target=target, draft=draft), monkeypatch, **options)
    faults = [one ^ many, short ^ long, sums]
    assert all(faults) if not deterministic else faults == [set()] * 3


def test_a_deterministic_tree_leaves_its_answers_out_of_the_prefix_cache(hybrid_pair, monkeypatch):
    monkeypatch.setattr("dflash.engine.resolve.can_be_batch_invariant", lambda dtype, device: True)
    hits, (prompt,), params = [], tiny.random_prompts([14]), SamplingParams(12)
    for options in ({"speculation": "chain"}, {"speculation": "tree", "tree_size": 4}):
        engine = hybrid_pair.engine(deterministic=True, kv_cache=KvCacheConfig(page_size=4), **options)
        number = engine.add(prompt, params)
        for _ in range(5):
            engine.step()
        preempt(engine)
        engine.generate([prompt + drain(engine)[number].token_ids], params)
        hits.append(engine.stats().prefix_hit_tokens)
        assert_idle(engine)
    assert hits == [24, 12]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "second", "speculation"),
    [
        ("qwen3", False, "chain"),
        ("qwen3_5_moe", True, "chain"),
        ("qwen3_5_text", True, "tree"),
        ("qwen3", False, "tree"),
    ],
)
def test_the_same_bits_whatever_the_batch_the_chunks_and_the_drafter(tmp_path, kind, second, speculation):
    sizes = {"hidden_size": 512, "vocab_size": 300, "max_position_embeddings": 2048, "head_dim": 64}
    if kind == "qwen3":
        target = geometry = tiny.write_target(tmp_path / "target", intermediate_size=1024, **sizes)
    else:
        heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 8}
        dims = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
        target, geometry = write_pair(tmp_path, kind, **sizes, **heads, **dims).target, tmp_path / "geometry"
    draft = tiny.write_drafter(tmp_path / "own", geometry, **DFLASH2 if second else {})
    loaded = tiny.TinyPair(target, draft).engine(device="cuda", dtype="bfloat16")
    prompts = tiny.random_prompts([700, 3, 130, 64, 17, 520, 40, 9] * 2, 300)
    prompts += [prompts[0][:600]]
    params = [SamplingParams(40, temperature=n % 2, top_p=0.9, seed=n, logprobs=0) for n in range(17)]

    def run(drafter=True, **options):
        pair = loaded.pair if drafter else type(loaded.pair)(loaded.pair.target, None, loaded.pair.tokenizer)
        cache = KvCacheConfig(2**28, prefix_caching=options.pop("caching", False))
        own = EngineOptions(deterministic=True, speculation=speculation, kv_cache=cache, **options)
        return Engine.from_options(own, pair).generate(prompts, params)

    alone = run(max_batch=1)
    for other in (run(max_batch=7, max_prefill_tokens=50, caching=True), run(max_batch=32)):
        assert traces(other) == traces(alone)
        assert [out.logprobs for out in other] == [out.logprobs for out in alone]
    if speculation == "chain":
        assert [out.logprobs for out in run(False, max_batch=5)] == [out.logprobs for out in alone]
