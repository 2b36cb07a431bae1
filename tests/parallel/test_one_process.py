"""What needs no second process."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from dflash import KvCacheConfig, OptionError, SamplingParams
from dflash.bench.shapes import shape_spec
from dflash.config import EngineOptions
from dflash.eval import settings
from dflash.models.loading.slices import Shard
from dflash.models.pair import PairSpec
from dflash.parallel.environment import timeout_seconds
from dflash.parallel.group import Group
from tests.support.ranks import loopback


def test_one_rank_starts_no_group_even_under_a_launcher(pair, monkeypatch):
    for name, value in (loopback(2) | {"RANK": "1"}).items():
        monkeypatch.setenv(name, value)
    engine = pair.engine()
    assert len(engine.generate([[1]], SamplingParams(3))[0].token_ids) == 3
    assert not dist.is_initialized()
    assert not any(module._forward_hooks for module in engine.pair.target.modules())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel": 2}, "runs alone; start it with `torchrun --nproc-per-node 2"),
        ({"context_parallel": 2, "speculation": "tree"}, "context_parallel is not supported with trees"),
        (
            {"context_parallel": 2, "speculation": "auto", "tree_size": 8},
            "context_parallel is not supported with trees",
        ),
        ({"tensor_parallel": 2, "deterministic": True}, "deterministic=True is not supported with tensor_parallel"),
    ],
)
def test_refusals(pair, options, message):
    with pytest.raises(OptionError, match=message):
        pair.engine(**options)


def test_the_gate_asks_for_the_same_bits_on_one_rank_only(pair, monkeypatch):
    monkeypatch.setattr("dflash.engine.resolve.can_be_batch_invariant", lambda *_: True)
    spec = PairSpec.read(str(pair.target), None)
    options = [settings.deterministic_if_possible(EngineOptions(tensor_parallel=ranks), spec) for ranks in (1, 2)]
    assert [own.deterministic for own in options] == [True, False]


def test_the_interleave_divides_the_page():
    assert KvCacheConfig(interleave=6, kernel_page_size=4).page_sizes == (24, 4)
    with pytest.raises(OptionError, match=r"interleave \(3\) must divide page_size \(16\)"):
        KvCacheConfig(page_size=16, interleave=3)


@pytest.mark.parametrize("text", ["soon", "0", "nan"])
def test_a_bad_timeout_is_named(monkeypatch, text):
    monkeypatch.setenv("DFLASH_TIMEOUT", text)
    with pytest.raises(OptionError, match="DFLASH_TIMEOUT"):
        timeout_seconds()


def test_a_target_that_does_not_divide_is_refused_with_the_sizes_that_do(pair, cli):
    code, _, error = cli("plan", *pair.flags, "--tensor-parallel", 3)
    assert code == 2
    assert "attention heads (4) or K/V heads (2); it can be 1, 2, 4\n" in error


def test_plan_shows_one_ranks_part(pair, cli):
    whole, part = (cli("plan", *pair.flags, *more)[1] for more in ((), ("--tensor-parallel=2", "--context-parallel=4")))
    assert "tokens of 768 B" in whole
    assert "on each of 8 ranks" in part
    assert "tokens of 96 B" in part


@pytest.mark.parametrize(("name", "ranks"), [("qwen3-8b", 8), ("qwen3.5-4b", 4), ("qwen3-30b-a3b", 8)])
def test_a_rank_holds_its_part_of_a_published_shape(name, ranks):
    spec = shape_spec(name, False)
    whole, part = (sum(weight.numel() for weight in spec.on_meta(Group(n))[0].parameters()) for n in (1, ranks))
    assert whole / ranks <= part <= 1.1 * whole / ranks


def test_a_rank_reads_only_what_it_keeps(pairs, monkeypatch):
    read, real = [], Shard.read

    class Counting:
        def __init__(self, stored):
            self.stored, self.get_shape = stored, stored.get_shape

        def __getitem__(self, index):
            read.append(self.stored[index].numel())
            return self.stored[index]

    monkeypatch.setattr(Shard, "read", lambda shard, place, stored, name: real(shard, place, Counting(stored), name))
    folder = pairs["hybrid"].target
    target = PairSpec.read(str(folder), None).build(torch.float32, torch.device("cpu"), Group(2, 1)).target
    assert sum(read) == sum(weight.numel() for weight in target.parameters())
    assert sum(read) < 0.55 * sum(tensor.numel() for tensor in load_file(folder / "model.safetensors").values())


def test_the_watchdog_ends_a_process_that_is_stuck_and_no_other():
    program = """
import time
from dflash.parallel import watchdog
watchdog._LAST_WORDS_SECONDS = 0
watch = watchdog.Watchdog(0.3)
with watch:
    pass
time.sleep(1.2)
print("idle")
with watch:
    time.sleep(900)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=600)
    assert (done.returncode, done.stdout) == (2, "idle\n")
    assert done.stderr.startswith("error: rank 0 lost contact with another rank")
