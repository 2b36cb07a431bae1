"""Cross-compiles every Triton kernel for each supported card, and checks its shared memory. It needs no GPU.

The real models run on meta tensors while the launches are recorded, so the tiles are those that the launchers choose on
that card. It fails if a kernel does not compile, takes too much shared memory, or is never launched.

    python scripts/compile_kernels.py
    python scripts/compile_kernels.py --cards 89 --shapes qwen3.5-4b --dtypes float32 --kernels attention
"""

import argparse
import json
import os
import pkgutil
import sys
from collections import defaultdict
from collections.abc import Iterator
from importlib import import_module
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).parents[1]))
os.environ.update(TRITON_INTERPRET="0")  # read when Triton is imported

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from dflash import known
from dflash.bench.shapes import FORMATS, SHAPE_NAMES, SMOLLM2, shape_configs
from dflash.config import EngineOptions, KvCacheConfig
from dflash.engine.resolve import resolve
from dflash.errors import OptionError
from dflash.models.drafters.spec import draft_spec
from dflash.models.loading.checkpoint import in_dtype
from dflash.models.pair import Pair, PairSpec
from dflash.models.spec import target_spec
from dflash.models.views import run_target
from dflash.ops import dispatch, kernels
from dflash.ops.kernels import launch
from dflash.ops.kernels.launch import Card
from dflash.ops.quant_weight import Layout
from dflash.parallel.group import Group
from dflash.parallel.mesh import Mesh
from dflash.request import SamplingNeeds
from dflash.runner.config import ResolvedConfig
from dflash.runner.prefill import PrefillInputs, PrefillSize
from dflash.runner.runner import build_step, run_decode, run_prefill
from dflash.runner.transfer import upload
from dflash.speculation.shapes import shapes_at
from dflash.train import kernels as train_kernels

KIB = 1024
CARDS = {
    80: Card(80, 108, 163 * KIB),  # A100
    86: Card(86, 82, 99 * KIB),  # RTX 3090
    89: Card(89, 128, 99 * KIB),  # RTX 4090
    90: Card(90, 132, 227 * KIB),  # H100
    120: Card(120, 170, 99 * KIB),  # RTX 5090
}
DTYPES = ("bfloat16", "float16", "float32")
# Each set of options that launches kernels or tiles of its own.
VARIANTS: tuple[dict[str, Any], ...] = (
    {},
    {"deterministic": True},
    {"deterministic": True, "speculation": "tree", "tree_size": 32},
    {"context_parallel": 2, "speculation": "chain"},
    {"draft_quantization": "fp8", "speculation": "chain"},
    {"kv_cache": KvCacheConfig(dtype="fp8"), "speculation": "chain"},
)
BATCHES = (1, 32)
PREFILLS = (PrefillSize(16, 1), PrefillSize(128, 8), PrefillSize(4096, 32))
# After a colon, the format of the target's weights.
SHAPES = ("smollm2", *SHAPE_NAMES)
SHAPES += tuple(f"{shape}:{own}" for shape in ("smollm2", "qwen3.8-27b", "qwen3.6-35b-a3b") for own in FORMATS)

_META, _GPU = torch.device("meta"), torch.device("cuda")
_EVERYTHING = SamplingNeeds(sampled=True, penalties=True, logprobs=True, biased=True, constrained=True)
_DISTINCT_LAYERS = 4  # a hybrid target has both kinds among its first four


class Launch(NamedTuple):
    kernel: JITFunction
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    origin: str

    @property
    def constants(self) -> dict[str, Any]:
        """The `constexpr` arguments and the launch options."""
        variables = {parameter.name for parameter in self.kernel.params if not parameter.is_constexpr}
        return {name: value for name, value in self._named().items() if name not in variables}

    def key(self, exhaustive: bool) -> tuple[Any, ...]:
        """Launches with one key count as one. Unless `exhaustive`, they may differ in the model's widths."""
        types = [getattr(value, "dtype", type(value)) for value in self._named().values()]
        boxes = [tuple(value.block_shape) for value in self._named().values() if hasattr(value, "block_shape")]
        constants = [item for item in self.constants.items() if exhaustive or _is_tiling(*item)]
        layouts = [value for value in self.constants.values() if isinstance(value, Layout)]
        formats = [own._replace(outputs=0, inputs=0) for own in layouts]
        return name_of(self.kernel), *types, *boxes, *constants, *formats

    def _named(self) -> dict[str, Any]:
        return dict(zip(self.kernel.arg_names, self.args, strict=False)) | self.kwargs


def _is_tiling(name: str, value: Any) -> bool:
    """Kernels name their tile sizes `BM`, `BLOCK`, `TILE` and so on. A switch chooses other code, so it counts too."""
    return name.startswith(("B", "num_")) or name in ("TILE", "ROWS", "PART", "STAGES") or isinstance(value, bool)


def name_of(kernel: JITFunction) -> str:
    return f"{kernel.fn.__module__.removeprefix('dflash.').removeprefix('ops.kernels.')}.{kernel.fn.__name__}"


def all_kernels() -> set[str]:
    """Finds every `triton.jit` function that no other one calls."""
    modules = [import_module(found.name) for found in pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}.")]
    values = [value for module in (*modules, train_kernels) for value in vars(module).values()]
    values += [value.fn for value in values if isinstance(value, triton.KernelInterface)]  # inside `autotune`
    own = [value for value in values if isinstance(value, JITFunction) and value.fn.__module__.startswith("dflash.")]
    used = [function.fn.__globals__.get(name) for function in own for name in function.fn.__code__.co_names]
    return set(map(name_of, own)) - {name_of(value) for value in used if isinstance(value, JITFunction)}


def spec_of(shape: str) -> PairSpec:
    shape, _, quantization = shape.partition(":")
    if shape == "smollm2":
        configs = SMOLLM2, json.loads(Path(known.DEFAULT_DRAFTER, "config.json").read_text())
    else:
        configs = shape_configs(shape)
    target = target_spec(configs[0] | {"quantization_config": FORMATS.get(quantization)}, shape)
    return PairSpec(target, draft_spec(configs[1], target, shape))


def configs_of(spec: PairSpec, dtype: torch.dtype) -> Iterator[ResolvedConfig]:
    for variant in VARIANTS:
        try:
            yield resolve(EngineOptions(max_batch=max(BATCHES), **variant), spec.target, spec.draft, dtype, _GPU)
        except OptionError:  # the engine refuses the variant for this pair, dtype or card
            if not variant:
                raise


def build(spec: PairSpec, dtype: torch.dtype) -> Pair:
    """Builds the pair without storage, and drops the target's layers that would only repeat launches."""
    with (
        patch("dflash.models.pair.random_weights", lambda module, own_dtype, *_: in_dtype(module, own_dtype)),
        patch.object(PairSpec, "is_crowded", lambda *_: bool(spec.target.quantization and not spec.target.tied)),
    ):
        pair = spec.build(dtype, _META)
    del pair.target.layers[_DISTINCT_LAYERS:]
    return pair


def run_engine(pair: Pair, config: ResolvedConfig) -> None:
    """Runs prefill and each shape of step, greedy and with every sampling feature."""
    planner = config.cache_planner()
    plan = planner.plan(planner.typical_bytes())
    mesh = Mesh(context=Group(config.options.context_parallel))
    step, _ = build_step(pair, config, plan, mesh, max(BATCHES))
    step.taps = (0,) * len(step.taps)
    dummy_slot = step.slot_table.dummy_slot
    if step.recurrent:
        step.recurrent.start(*[upload([0], _META)] * 3)
    for needs in (SamplingNeeds(), _EVERYTHING):
        for size in PREFILLS:
            inputs = [upload(values, _META) for values in PrefillInputs.of([], size, dummy_slot)]
            run_prefill(step, needs, plan.max_seq_len, *inputs)
        for batch in BATCHES:
            for shape in shapes_at(batch, config.shapes):
                run_decode(step, shape, needs, plan.max_seq_len, upload([dummy_slot] * batch, _META))


def run_training(pair: Pair) -> None:
    """Runs the target without a cache, its causal attention, and the drafter's attention with its gradients."""
    assert pair.drafter
    run_target(pair.target, torch.empty(2, 512, dtype=torch.int64, device=_META))
    # The trainer's own drafters have the target's heads.
    for stack, runs in ((pair.target.spec, 1), (pair.target.spec, 2), (pair.drafter.spec.stack, 2)):
        q = torch.empty(1024, stack.heads, stack.head_dim, dtype=pair.dtype, device=_META)
        k, spans = q.new_empty(2048, stack.kv_heads, stack.head_dim), q.new_empty(runs, 2, len(q), dtype=torch.int32)
        out, lse = train_kernels.forward(q, k, k, spans)
        if runs == 2:
            train_kernels.backward(0, q, k, k, spans, out, lse, out)


def record(card: Card, shape: str, dtype_name: str) -> list[Launch]:
    launches, spec, dtype = [], spec_of(shape), getattr(torch, dtype_name)

    def intercept(kernel: JITFunction, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        launches.append(Launch(kernel, args, kwargs, f"{shape} in {dtype_name}"))

    with (
        torch.no_grad(),
        patch.object(JITFunction, "run", intercept),
        patch.object(launch, "card_of", lambda device: card),
        patch.object(torch.cuda, "is_available", lambda: True),
        patch.object(dispatch, "has_bfloat16", lambda device: True),
        patch.object(dispatch, "has_kernels", lambda device: True),
        patch.object(dispatch, "use_kernel", lambda tensor: True),
    ):
        pair = build(spec, dtype)
        for config in configs_of(spec, dtype):
            run_engine(pair, config)
        if not spec.target.quantization:
            run_training(pair)
    return launches


def shared_memory(card: Card, one: Launch) -> int:
    """Compiles a launch down to the card's binary. Triton asks its driver only which card it is compiling for."""
    driver = SimpleNamespace(
        get_current_device=lambda: card.capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", card.capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    return one.kernel.run(*one.args, grid=(1,), warmup=True, **one.kwargs).metadata.shared


def check(card: Card, launches: list[Launch]) -> list[str]:
    """Prints each kernel's largest shared memory, and returns the faults."""
    faults, by_kernel = [], defaultdict(list)
    for one in launches:
        by_kernel[name_of(one.kernel)].append(one)
    for name, own in sorted(by_kernel.items()):
        most = 0
        for one in own:
            where = f"sm_{card.capability}: {name} for {one.origin}, with {one.constants},"
            try:
                needed = shared_memory(card, one)
            except Exception as error:
                faults.append(f"{where} does not compile: {error}")
                continue
            most = max(most, needed)
            if needed > card.shared_bytes:
                faults.append(f"{where} needs {needed:,} bytes of shared memory, of {card.shared_bytes:,}")
        sizes = f"{most / KIB:5.1f} of {card.shared_bytes // KIB} KiB"
        print(f"sm_{card.capability:<4} {name:<36} {len(own):4} compiled, at most {sizes}", flush=True)
    return faults


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cards", nargs="+", type=int, choices=CARDS, default=list(CARDS))
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=("bfloat16", "float32"))
    parser.add_argument("--kernels", nargs="+", default=[""], help="only the kernels whose names start with these")
    parser.add_argument("--exhaustive", action="store_true", help="each specialisation, and not one for each tiling")
    parser.add_argument("--no-compile", action="store_true", help="only check that each kernel is launched")
    given = parser.parse_args(arguments)
    unreached, starts = all_kernels(), tuple(given.kernels)
    for start in starts:
        if not any(name.startswith(start) for name in unreached):
            parser.error(f"no kernel's name starts with {start!r}; they are {', '.join(sorted(unreached))}")
    unreached = {name for name in unreached if name.startswith(starts)}

    faults = []
    for card in map(CARDS.__getitem__, given.cards):
        distinct = {}
        for shape, dtype in product(given.shapes, given.dtypes):
            distinct |= {one.key(given.exhaustive): one for one in record(card, shape, dtype)}
        launches = [one for one in distinct.values() if name_of(one.kernel).startswith(starts)]
        names = {name_of(one.kernel) for one in launches}
        unreached -= names
        print(f"sm_{card.capability}: {len(launches)} distinct launches of {len(names)} kernels", flush=True)
        if not given.no_compile:
            faults += check(card, launches)
    is_whole = all(getattr(given, name) == parser.get_default(name) for name in ("cards", "shapes", "dtypes"))
    if is_whole or given.no_compile:
        faults += [f"{name} was never launched; add the options that use it to VARIANTS" for name in sorted(unreached)]
    elif unreached:
        print(f"not launched for these cards, shapes and dtypes: {', '.join(sorted(unreached))}")
    for fault in faults:
        print(f"error: {fault}", file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
