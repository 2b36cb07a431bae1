"""On a GPU: checks each quantised GEMM against its torch form, and times it beside bfloat16.

Each is timed in a CUDA graph, over copies of its weights that together exceed the L2 cache. A time includes rounding
the activations to FP8, and for a layer's two output projections the norm that adds up their split-K partials. It exits
with 1 if a result is wrong. `--sweep` tries other tiles, and prints the best as `ops/kernels/quant_tuning.py` has them.

    python scripts/time_gemm.py
    python scripts/time_gemm.py --sweep
    python scripts/time_gemm.py --sweep --formats nvfp4 fp8-rows
    python scripts/time_gemm.py --sweep --formats int4-hopper --rows 64 128 256
    python scripts/time_gemm.py --sweep --formats int4 --rows 64 --widths 27B --tiles 64,128,4,4 64,64,5,4,1,128,1
"""

import argparse
import copy
import multiprocessing
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import groupby, product
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from dflash.bench.limits import seconds_of
from dflash.models.quant.rounding import randomize
from dflash.ops import experts, linear, norm, quant
from dflash.ops.dispatch import kernel_of
from dflash.ops.kernels import launch
from dflash.ops.kernels import quant_tuning as tuning
from dflash.ops.kernels.quant import has_scaled_mm
from dflash.ops.kernels.quant_tuning import Tiles
from dflash.ops.quant_weight import Layout, QuantWeight

DTYPE = torch.bfloat16
FORMATS = {
    "bf16": None,
    "fp8": Layout("fp8", 0, 0, 128, 128, fp8_inputs=True),
    "fp8-rows": Layout("fp8", 0, 0, fp8_inputs=True),
    "int4": Layout("int4", 0, 0, 128, has_zeros=True),
    "nvfp4": Layout("fp4", 0, 0, 16),
    "int4-32": Layout("int4", 0, 0, 32),
    "fp8-cast": Layout("fp8", 0, 0, 128, 128),
    "int4-hopper": Layout("int4", 0, 0, 128, has_zeros=True),  # its tiles go to Hopper's kernel, not the portable one
}


class Gemm(NamedTuple):
    form: str  # input, output, gated, head or experts
    outputs: int  # for experts, the width of one
    inputs: int
    rest: int = 0  # more outputs, in bfloat16


WIDTHS = {
    "4B": [
        Gemm("input", 6144, 2560),
        Gemm("output", 2560, 4096),
        Gemm("gated", 19456, 2560),
        Gemm("output", 2560, 9728),
    ],
    "27B": [
        Gemm("input", 16384, 5120, 96),
        Gemm("output", 5120, 6144),
        Gemm("gated", 34816, 5120),
        Gemm("output", 5120, 17408),
    ],
    "experts": [Gemm("experts", 512, 2048)],
    "head": [Gemm("head", 151936, 2560)],
}
_EXPERTS, _TOP = 256, 8
_BEYOND_L2 = 160 * 2**20
_TOLERANCE = 0.02  # of a row's relative error
_SPLITS_TRIED = (1, 2, 3, 4, 6)  # as programs for each SM; they need no compiling


class Case(NamedTuple):
    format: str
    widths: str
    gemm: Gemm
    rows: int
    tiles: Tiles | None = None  # in place of the table's
    gated: bool = False  # which of the table's two they replace


def candidates(name: str, rows: int, is_experts: bool) -> list[Tiles]:
    """Few rows need many bytes in flight, and many rows need large tiles."""
    if name == "int4-hopper":
        shapes = [(64, 3, 4), (64, 4, 4), (128, 4, 8)]
        return [Tiles(m, *shape) for m in ([64] if rows <= 64 else [128, 256]) for shape in shapes]
    is_4_bit = name in ("int4", "int4-32", "nvfp4")
    if rows <= 32 or (is_experts and rows <= 256):
        shapes = [(64, 3, 4), (64, 4, 4), (64, 7, 4), (128, 4, 4), (128, 4, 8)]
        own = [Tiles(16 if is_experts else 32, *shape, fused=is_4_bit) for shape in shapes]
        return [*own, own[1]._replace(k=256) if name == "fp8-rows" else own[1]._replace(fused=not is_4_bit)]
    if rows <= 64:
        return [
            Tiles(64, *shape, fused=fused)
            for shape in ((64, 4, 4), (128, 3, 4), (128, 4, 8))
            for fused in {False, is_4_bit}
        ]
    own = [Tiles(128, 64, 3, 4), Tiles(128, 128, 3, 4), Tiles(128, 128, 4, 8)]
    return [*own, Tiles(128, 256, 4, 8), Tiles(256, 128, 3, 8)] if is_4_bit else own


def matrix(name: str, shape: tuple[int, ...], device: torch.device) -> Tensor | QuantWeight:
    if (layout := FORMATS[name]) is None:
        return torch.empty(shape, dtype=DTYPE, device=device).normal_(0, 0.02)
    with torch.device(device):
        weight = QuantWeight(layout._replace(outputs=torch.Size(shape[:-1]).numel(), inputs=shape[-1]), shape)
    if layout.encoding == "int4":
        weight.to(DTYPE)
    if device.type != "meta":
        randomize(weight, torch.Generator(device).manual_seed(0), 0.02)
    return weight


@lru_cache(8)
def weights_of(name: str, gemm: Gemm, device: torch.device) -> list[Any]:
    """Returns copies of a GEMM's weights. A step's rows choose enough experts to exceed the cache with one."""
    form, outputs, inputs, rest = gemm
    if form == "experts":
        shapes = (2 * outputs, inputs), (inputs, outputs)
        return [
            experts.ExpertWeights(
                *(matrix(name, (*count, *shape), device) for count in ((_EXPERTS,), ()) for shape in shapes)
            )
        ]
    first = matrix(name, (outputs + (rest if name == "bf16" else 0), inputs), device)
    more = matrix("bf16", (rest, inputs), device) if rest and name != "bf16" else None
    count = 1 if device.type == "meta" else launch.cdiv(_BEYOND_L2, first.nbytes)
    return [(first, more), *(copy.deepcopy((first, more)) for _ in range(count - 1))]


@lru_cache(8)
def inputs_of(gemm: Gemm, rows: int, device: torch.device) -> tuple[Tensor, experts.Routing | None]:
    scores = torch.randn(1, rows, _EXPERTS + 1, device=device)
    routing = experts.route.__wrapped__(scores, _EXPERTS, _TOP, True) if gemm.form == "experts" else None
    return torch.randn(rows, gemm.inputs, device=device).to(DTYPE), routing


def result_of(case: Case, weights: Any, form_of: Callable[..., Any], device: torch.device) -> Tensor:
    form, is_plain, (x, routing) = case.gemm.form, case.format == "bf16", inputs_of(case.gemm, case.rows, device)
    if form == "experts":
        return form_of(experts.run_experts)(x, routing, weights)
    weight, rest = weights
    if form == "head":
        return form_of(linear.logits if is_plain else quant.quant_logits)(x, weight)[None]
    if form == "gated":
        return form_of(linear.gated_project if is_plain else quant.quant_gated_project)(x, weight, None)[None]
    out = (
        form_of(linear.project)(x, weight, None)
        if is_plain
        else form_of(quant.quant_project)(x, weight, None, False, rest)
    )
    return form_of(norm.add_norm)(out, None, x[0, : out.shape[2]], 1e-6)[1][None] if form == "output" else out


def kernel(op: Any) -> Callable[..., Any]:
    return kernel_of(op.__wrapped__)


@contextmanager
def tuned(case: Case) -> Iterator[None]:
    """Has the launchers take the case's tiles, and a kernel that uses them whatever the rows."""
    usual = tuning.look_up

    def look_up(table: Any, layout: Layout, rows: float, gated: bool) -> Tiles:
        return case.tiles if case.tiles and gated == case.gated else usual(table, layout, rows, gated)

    limits = dict.fromkeys(tuning.OWN_ROWS, case.rows) if case.tiles else {}
    may_use_gluon = not case.tiles or case.format == "int4-hopper"
    with (
        patch.object(tuning, "look_up", look_up),
        patch.dict(tuning.OWN_ROWS, limits),
        patch("dflash.ops.kernels.quant.has_gluon", lambda device: may_use_gluon and launch.has_gluon(device)),
    ):
        yield


def compile_only(job: tuple[Case, launch.Card]) -> None:
    """Puts a case's kernels into Triton's cache on disk. It runs in a forked process, which must not touch the GPU."""
    (case, card), meta, run = job, torch.device("meta"), JITFunction.run
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", card.capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    with (
        suppress(Exception),  # the timing meets it again, and reports it
        patch.object(launch, "card_of", lambda device: card),
        patch.object(JITFunction, "run", lambda *args, warmup, **keys: run(*args, warmup=True, **keys)),
        tuned(case),
    ):
        result_of(case, weights_of(case.format, case.gemm, meta)[0], kernel, meta)


@lru_cache(8)
def wanted_for(case: Case, device: torch.device) -> Tensor:
    with torch.enable_grad():  # the ops inside a torch form then take theirs too
        return (
            result_of(case, weights_of(case.format, case.gemm, device)[0], lambda op: op.__wrapped__, device)
            .float()
            .sum(0)
        )


def measure(case: Case, device: torch.device, faults: list[str]) -> float:
    """Returns the case's microseconds, or infinity with a new entry in `faults`."""
    copies, wanted = (
        weights_of(case.format, case.gemm, device),
        wanted_for(case._replace(tiles=None, gated=False), device),
    )
    with tuned(case):
        try:
            got = result_of(case, copies[0], kernel, device).float().sum(0)
        except Exception as error:
            faults.append(f"{case} fails: {str(error)[-400:]}")
            return float("inf")
        if not (error := float(((got - wanted).norm(dim=1) / wanted.norm(dim=1)).max())) < _TOLERANCE:
            faults.append(f"{case} is wrong: a row's relative error is {error:.3g}")
            return float("inf")
        work = copies[:1] if case.rows > 1024 else copies * launch.cdiv(8, len(copies))
        return 1e6 * seconds_of(lambda: [result_of(case, own, kernel, device) for own in work], device, 5) / len(work)


def print_table(times: dict[Case, float]) -> None:
    print(f"{'widths':8}{'rows':>5} {'format':9}{'us':>9}{'bf16/it':>8}  each GEMM")
    rows = defaultdict(list)
    for case, micros in times.items():
        if case.tiles is None:
            rows[case.widths, case.rows, case.format].append(micros)
    for (widths, count, name), each in sorted(rows.items(), key=lambda row: row[0][:2]):
        gain = sum(rows.get((widths, count, "bf16"), [float("nan")])) / sum(each)
        print(f"{widths:8}{count:5} {name:9}{sum(each):9.1f}{gain:8.2f}  {' '.join(f'{own:.1f}' for own in each)}")


def print_sweep(times: dict[Case, float]) -> None:
    """Ranks the tiles by their times over the table's, with each set of widths counting the same."""
    sums: dict[Any, Any] = defaultdict(lambda: defaultdict(lambda: defaultdict(float)))
    for case, micros in times.items():
        is_experts = case.gemm.form == "experts"
        table = "EXPERTS" if is_experts else "HOPPER" if case.format == "int4-hopper" else "DENSE"
        for gated in (False, True) if is_experts and not case.tiles else [case.gated or case.gemm.form == "gated"]:
            sums[case.format, table, case.rows, gated][case.tiles][case.widths] += micros
    for (name, table, rows, gated), tried in sums.items():
        if len(tried) > 1:
            print(f"\n{table}, {name}, {rows} rows, {'gated' if gated else 'plain'}")
            ranked = sorted(tried, key=lambda tiles: sum(tried[tiles][own] / tried[None][own] for own in tried[None]))
            best = [next(run) for _, run in groupby(filter(None, ranked), lambda tiles: tiles._replace(per_sm=0))]
            for tiles in (None, *best[:3]):
                figures = "  ".join(f"{own} {micros:.1f}" for own, micros in tried[tiles].items())
                print(f"  {figures}  {f'Tiles{tuple(tiles)}' if tiles else 'as the engine has it'}")


def cases_of(given: argparse.Namespace) -> Iterator[Case]:
    for name, widths in product(given.formats, given.widths):
        for gemm, rows in product(WIDTHS[widths], given.rows):
            is_portable = gemm.rest or gemm.form == "experts" or rows < tuning.HOPPER_LEAST_ROWS
            if (gemm.form == "head" and rows > 256) or (name == "int4-hopper" and is_portable):
                continue
            yield Case(name, widths, gemm, rows)
            if given.sweep and name != "bf16":
                kinds = (False, True) if gemm.form == "experts" else [gemm.form == "gated"]
                for gated, tiles in product(kinds, given.tiles or candidates(name, rows, gemm.form == "experts")):
                    for per_sm in (
                        _SPLITS_TRIED[: 2 if rows > 64 else None] if gemm.form not in ("gated", "experts") else [1]
                    ):
                        yield Case(name, widths, gemm, rows, tiles._replace(per_sm=per_sm), gated)


def tiles_from(text: str) -> Tiles:
    tiles = Tiles(*map(int, text.split(",")))
    return tiles._replace(fused=bool(tiles.fused))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sweep", action="store_true", help="also try other tiles; it has fewer cases by default")
    parser.add_argument("--formats", nargs="+", choices=FORMATS)
    parser.add_argument("--widths", nargs="+", choices=WIDTHS)
    parser.add_argument("--rows", nargs="+", type=int)
    parser.add_argument("--tiles", nargs="+", type=tiles_from, help=f"to sweep, each as {','.join(Tiles._fields)}")
    given = parser.parse_args()
    given.formats = given.formats or (["bf16", "fp8", "int4"] if given.sweep else list(FORMATS)[:5])
    given.widths = given.widths or list(WIDTHS)[: 3 if given.sweep else None]
    given.rows = given.rows or ([16, 256] if given.sweep else [16, 64, 256, 4096])
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    device, cases, start = torch.device("cuda", 0), list(cases_of(given)), time.monotonic()
    card, faults = launch.card_of(device), list[str]()
    torch.set_grad_enabled(False)

    jobs = [(case, card) for case in cases if not case.tiles or case.tiles.per_sm == 1]
    with multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0))) as pool:
        pool.map(compile_only, jobs, chunksize=1)
    print(f"{torch.cuda.get_device_name()}; {len(jobs)} cases compiled in {time.monotonic() - start:.0f} s", flush=True)
    if card.capability >= 89:
        for name, group in (("rows", 0), ("blocks", 128)):
            alone, with_rest = (has_scaled_mm(device, group, has_rest) for has_rest in (False, True))
            print(f"the vendor's FP8 GEMM takes scales by {name}: {alone}; beside 16-bit rows: {with_rest}")
    times = {case: measure(case, device, faults) for case in cases}
    print_table(times)
    print_sweep(times)
    for fault in faults[:12]:
        print(f"error: {fault}", file=sys.stderr)
    print(f"{len(times)} cases, {len(faults)} faults, {time.monotonic() - start:.0f} s")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
