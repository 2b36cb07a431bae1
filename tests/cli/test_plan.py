"""`dflash plan`. Unless an engine is built beside it, the folders hold a config and no weights."""

import json
import re

import pytest
import torch

from dflash import KvCacheConfig
from dflash.bench.shapes import shape_configs
from dflash.engine.footprint import footprint
from dflash.ops.int8 import has_int8
from tests.models.test_drafter import MIXED
from tests.support import families, tiny

GIB = 2**30


@pytest.fixture
def plan(cli, tmp_path):
    """For Qwen3.5-4B and its drafter. Returns the exit code, and the output's lines or the error."""
    for name, config in zip(("target", "draft"), shape_configs("qwen3.5-4b"), strict=True):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))

    def run(*flags, gpu=80):
        models = "--model", tmp_path / "target", "--draft", tmp_path / "draft"
        code, out, error = cli("plan", *models, "--gpu-memory", gpu, "--no-draft-quantization", *flags)
        return code, error or [" ".join(line.split()) for line in out.splitlines()]

    return run


def shares(lines):
    return re.findall(r"(\w+) pool .* ([\d.]+)%", "\n".join(lines))


def test_the_figures_of_qwen3_5_4b(plan):
    code, lines = plan("--max-batch", 2, "--max-seq-len", 1008, "--no-prefix-caching", "--speculation", "chain")
    assert code == 0
    (reserve, unit), total = lines.pop(9).split()[1:3], lines.pop(9).split()
    assert (unit, total[2:]) == ("GiB", ["GiB", "of", "80.00", "GiB"])
    assert float(total[1]) == pytest.approx(9.37 + float(reserve), abs=0.011)
    assert lines[2:] == [
        "target weights 7.83 GiB",  # 4,205,751,296 parameters
        "drafter weights 1.24 GiB",  # 634,425,856, and a second copy of 6 layers' K and V weights, 2,048 x 2,560 each
        # A request takes 1,008 + 16 rows, or 64 pages; with the scratch page, a pool has 129.
        "target pool 64.50 MiB 24.8% 2,048 tokens of 32.00 KiB",  # 8 layers x 2 x 4 heads x 256 x 2 bytes
        "draft pool 8.06 MiB 3.1% 2,048 tokens of 4.00 KiB",  # 1 x 2 x 8 x 128 x 2
        "draft_window pool 40.31 MiB 15.5% 2,048 tokens of 20.00 KiB",  # 5 x 2 x 8 x 128 x 2
        "recurrent pool 147.38 MiB 56.6% 2 states of 49.12 MiB",  # 24 layers x (32 x 128 x 128 x 4 + 3 x 8,192 x 2)
        # 24 x 32 rows x (14,336 x 2 + 32 x 4); for 2 slots and the dummy, a backlog of 24 x 32 x (6,144 x 2 + 32 x 4)
        "recurrent journal 48.38 MiB for steps of up to 32 rows",
        "",
        "Requests that fit at once (max_batch is 2):",
        "2 of 1,008 tokens",
    ]


def test_pool_ratio_from_a_flag_and_from_yaml_overrides_avg_seq_len(plan, tmp_path):
    (config := tmp_path / "plan.yaml").write_text("kv_cache:\n  pool_ratio: [0.4, 0.1, 0.2, 0.3]\n  avg_seq_len: 100\n")
    code, lines = plan("--pool-ratio", "0.4,0.1,0.2,0.3", "--max-bytes", 50 * GIB)
    assert code == 0
    assert shares(lines) == [("target", "40.0"), ("draft", "10.0"), ("draft_window", "20.0"), ("recurrent", "30.0")]
    assert plan("--config", config, "--max-bytes", 50 * GIB)[1][:10] == lines[:10]


def test_avg_seq_len_from_a_flag_and_from_yaml_sizes_the_pools(plan, tmp_path):
    (config := tmp_path / "plan.yaml").write_text("kv_cache:\n  avg_seq_len: 496\n")
    sizes = "--max-seq-len", 4080, "--max-batch", 9, "--speculation", "chain"
    _, lines = plan("--avg-seq-len", 496, *sizes)
    assert "8,192 tokens of 32.00 KiB" in lines[4]  # one request of 4,096 rows and eight of 512
    assert lines[-2:] == ["16 of 496 tokens", "2 of 4,080 tokens"]
    assert plan("--config", config, *sizes)[1] == lines != plan(*sizes)[1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--pool-ratio", "0.5,0.5"], "the pools here are target, draft, draft_window, recurrent"),
        (["--pool-ratio", "0.5,0.5,0.5,0.5"], "must sum to 1"),
        (["--avg-seq-len", 0], "avg_seq_len"),
        (["--avg-seq-len", 101, "--max-seq-len", 100], "is above max_seq_len"),
        (["--device", "cpu"], "device is cpu"),
    ],
)
def test_bad_input(plan, flags, message):
    code, error = plan(*flags)
    assert code == 2
    assert message in error


def test_a_device_that_is_too_small(plan):
    code, lines = plan(gpu=8)
    assert (code, lines[-1]) == (1, "This does not fit the device.")


@pytest.mark.parametrize("cache", [{}, {"avg_seq_len": 40}, {"pool_ratio": [0.4, 0.1, 0.2, 0.3], "max_bytes": 2**21}])
def test_the_plan_is_what_an_engine_allocates(tmp_path, cache):
    target = families.write_family(tmp_path / "target", "qwen3_5_text")
    pair = tiny.TinyPair(target, tiny.write_drafter(tmp_path / "draft", target, **MIXED))
    engine = pair.engine(max_batch=3, kv_cache=KvCacheConfig(**cache))
    size, step = footprint(engine.options), engine.core.runner.step
    states = step.recurrent.states
    allocated = [own.pool.nbytes for own in engine.core.runner.caches.values()] + [
        states.matrices.nbytes + states.tails.nbytes
    ]
    assert [pool.bytes for pool in size.plan().cache.pools] == allocated
    assert size.plan().journal_bytes == sum(part.nbytes for part in (*step.recurrent.journal, *states.backlog))
    assert size.target_bytes == sum(weight.nbytes for weight in engine.pair.target.parameters())
    drafter = engine.pair.drafter
    assert size.drafter_bytes == sum(w.nbytes for w in (*drafter.parameters(), drafter.context_projection()[0]))


def test_it_reads_the_config_file_of_generate(cli, pair, tmp_path):
    (file := tmp_path / "run.yaml").write_text("max_batch: 3\nmax_tokens: 5\n")
    code, out, _ = cli("plan", *pair.flags, "--config", file)
    assert (code, "max_batch is 3" in out) == (0, True)


@pytest.mark.parametrize(("kind", "label"), [("fp8", "drafter in FP8"), ("int8", "drafter in int8")])
def test_the_drafters_copy_is_named_by_its_format(cli, pair, kind, label):
    if kind == "int8" and not has_int8(torch.device("cpu")):
        pytest.skip("this CPU has no int8 GEMM")
    assert label in cli("plan", *pair.flags, "--draft-quantization", kind)[1]
