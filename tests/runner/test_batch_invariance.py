import pytest
import torch

from dflash import Engine, KvCacheConfig, SamplingParams
from dflash.config import EngineOptions
from dflash.ops.linear import gated_project, logits, project
from tests.support import tiny
from tests.support.kernels import HALF, assert_near, kernel, noise, torch_form
from tests.support.oracles import traces


@pytest.mark.kernel
@pytest.mark.parametrize("op", [project, gated_project, logits])
def test_gemms_of_many_rows(op):
    given = noise(300, 512, dtype=HALF), (noise(128, 512) / 20).to(HALF), *([] if op is logits else [None])
    whole = kernel(op)(*given, batch_invariant=True)
    if whole.is_cuda:  # the interpreter multiplies with NumPy, whose bits are its own
        for rows in (1, 16, 20, 64, 128):
            assert torch.equal(kernel(op)(given[0][-rows:], *given[1:], batch_invariant=True), whole[..., -rows:, :])
    assert_near(whole.view(-1, *whole.shape[-2:]).sum(0), torch_form(op)(*given).squeeze(0), HALF)


@pytest.mark.gpu
def test_the_same_bits_whatever_the_batch_the_chunks_and_the_drafter(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "vocab_size": 300, "max_position_embeddings": 2048}
    target = tiny.write_target(tmp_path / "target", head_dim=64, **sizes)
    loaded = tiny.TinyPair(target, tiny.write_drafter(tmp_path / "draft", target)).engine(
        device="cuda", dtype="bfloat16"
    )
    prompts = tiny.random_prompts([700, 3, 130, 64, 17, 520, 40, 9] * 2, 300)
    prompts += [prompts[0][:600]]
    params = [SamplingParams(40, temperature=n % 2, top_p=0.9, seed=n, logprobs=0) for n in range(17)]

    def run(drafter=True, **options):
        pair = loaded.pair if drafter else type(loaded.pair)(loaded.pair.target, None, loaded.pair.tokenizer)
        cache = KvCacheConfig(2**27, prefix_caching=options.pop("caching", False))
        return Engine.from_options(EngineOptions(deterministic=True, kv_cache=cache, **options), pair).generate(
            prompts, params
        )

    alone = run(max_batch=1)
    for other in (run(max_batch=7, max_prefill_tokens=50, caching=True), run(max_batch=32)):
        assert traces(other) == traces(alone)
        assert [out.logprobs for out in other] == [out.logprobs for out in alone]
    assert [out.logprobs for out in run(False, max_batch=5)] == [out.logprobs for out in alone]
