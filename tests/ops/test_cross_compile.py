"""A quick part of `scripts/compile_kernels.py`. It runs in other processes, since Triton interprets in this one."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

SCRIPT = Path(__file__).parents[2] / "scripts" / "compile_kernels.py"
# Changes what the script knows, and then runs it.
PROGRAM = """
import runpy, sys
script = runpy.run_path(sys.argv[1])["main"].__globals__
{change}
sys.exit(script["main"](sys.argv[2:]))
"""


def run(flags, change=""):
    command = [sys.executable, "-c", PROGRAM.format(change=change), SCRIPT, *flags.split()]
    return subprocess.run(command, capture_output=True, text=True, timeout=900)


def test_every_kernel_is_launched_and_one_that_is_not_is_named():
    unused = "import triton, dflash.ops.kernels.norm as norm; norm.unused = triton.jit(norm.add_norm)"
    done = run(
        "--no-compile --cards 90 --dtypes bfloat16 --shapes qwen3.5-4b qwen3-30b-a3b qwen3.6-35b-a3b:int4", unused
    )
    assert re.findall(r"(\S+) was never launched", done.stderr) == ["norm.add_norm"], done.stderr
    assert done.returncode == 1


def test_float32_heads_of_256_fit_a_4090():
    widest = "widest = lambda *given: [one for one in record(*given) if one.constants.get('DIM') == 256]"
    kernels = "attention._attend train.kernels._query_gradients"
    change = f"record = script['record']; {widest}; script.update(record=widest, VARIANTS=[{{}}], BATCHES=[32])"
    done = run(f"--cards 89 --dtypes float32 --shapes qwen3.5-4b --kernels {kernels}", change)
    assert done.returncode == 0, done.stderr
    assert len(re.findall(r"compiled, at most +[1-9]", done.stdout)) == 2


def test_too_much_shared_memory_is_a_fault():
    smaller = "script.update(CARDS={120: script['Card'](120, 170, 4096)}, VARIANTS=[])"
    done = run("--cards 120 --dtypes bfloat16 --shapes smollm2 --kernels train.kernels._forward", smaller)
    assert done.returncode == 1
    assert re.search(r"sm_120: train.kernels._forward for smollm2 .* of shared memory, of 4,096", done.stderr)


def test_hoppers_own_kernels_compile():
    """The interpreter cannot run them, so this is all that checks them without that card."""
    first = "first = lambda *given: list({one.kernel: one for one in record(*given)}.values())"
    change = f"record = script['record']; {first}; script.update(record=first, VARIANTS=[{{}}], BATCHES=[1])"
    done = run("--cards 90 --dtypes bfloat16 --shapes smollm2 smollm2:int4 --kernels hopper", change)
    assert done.returncode == 0, done.stderr
    assert len(re.findall(r"compiled, at most +[1-9]", done.stdout)) == 3
