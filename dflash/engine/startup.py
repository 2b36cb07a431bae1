"""Starts an engine: resolves its options, loads the pair, sizes the memory, and makes the core.

With several ranks, all get a core or all get an error, and their plan is that of the rank with the least memory.
"""

import gc
import secrets
import traceback
from dataclasses import replace
from functools import partial

import torch

from dflash.config import EngineOptions
from dflash.engine.core import EngineCore, logger
from dflash.engine.fallback import read_pair
from dflash.engine.lockstep import LockstepCore
from dflash.engine.resolve import check_options, resolve
from dflash.errors import OptionError, RankError
from dflash.models.loading.target_source import AdaptedSource
from dflash.models.pair import Pair, PairSpec, placement
from dflash.parallel.hosts import Hosts
from dflash.parallel.mesh import Mesh, mesh_for
from dflash.runner.config import ResolvedConfig
from dflash.runner.memory import MemoryPlan, free_bytes, plan_memory
from dflash.runner.peaks import Peaks, measure_peaks
from dflash.speculation.policy import AdaptivePolicy, PolicyFactory
from dflash.speculation.proposer import ProposerSpec


def open_core(
    options: EngineOptions, pair: Pair | PairSpec | None, proposer: ProposerSpec | None, policy: PolicyFactory | None
) -> EngineCore:
    """If this fails, it leaves nothing allocated."""
    try:
        with torch.inference_mode(False):  # its tensors could not be written from another thread
            return _open(options, pair, proposer, policy)
    except BaseException as error:
        # A traceback keeps its frames' variables alive, and with them the weights, as long as the caller keeps it.
        for cause in filter(None, (error, error.__context__)):
            traceback.clear_frames(cause.__traceback__)
        release_gpu_memory()
        if isinstance(error, torch.OutOfMemoryError):
            raise OptionError(f"the models and their caches do not fit the device: {error}") from None
        raise


def release_gpu_memory() -> None:
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


def _open(
    options: EngineOptions, given: Pair | PairSpec | None, proposer: ProposerSpec | None, policy: PolicyFactory | None
) -> EngineCore:
    check_options(options)
    dtype, device = (given.dtype, given.device) if isinstance(given, Pair) else placement(options)
    mesh = mesh_for(options.tensor_parallel, options.context_parallel, device)
    hosts = mesh.hosts

    def load() -> tuple[Pair, ResolvedConfig]:
        if isinstance(given, Pair):
            if given.ranks != mesh.tensor:
                ranks = options.tensor_parallel
                raise OptionError(f"the pair was not loaded for tensor_parallel={ranks} on these ranks")
            if options.quantization not in (None, given.quantization):
                raise OptionError(f"the pair was not loaded with quantization={options.quantization!r}")
            draft = given.drafter.spec if given.drafter else None
            return given, resolve(options, given.target.spec, draft, dtype, device, proposer)
        settled, spec = (options, given.under(options)) if given else read_pair(options)
        part = spec.part(options.tensor_parallel)
        config = resolve(settled, part.target, part.draft, dtype, device, proposer)  # before the weights load
        return spec.build(dtype, device, mesh.tensor), config

    # Each rank may have the files in another place.
    anywhere = replace(options, model="-", draft=options.draft and "-", adapter=options.adapter and "-", device="auto")
    hosts.numbers("the engine's options", anywhere)
    pair, config = hosts.together("loading", load)
    _check_commits(pair, hosts)
    if pair.tokenizer.trusts_special_tokens != options.trust_special_tokens:
        pair = replace(pair, tokenizer=pair.tokenizer.trusting(options.trust_special_tokens))
    memory = _plan(pair, config, mesh)
    if memory.notice:
        logger.warning(memory.notice)
    shapes = memory.config.shapes
    own_policy = policy(shapes) if policy else AdaptivePolicy(shapes, config.drafter_rows, device.type == "cuda")
    if mesh.replica.alone:
        return EngineCore(pair, memory, mesh, own_policy)
    secret = hosts.numbers("the seed", own=secrets.randbits(63))[0]
    return hosts.together("the caches", partial(LockstepCore, pair, memory, mesh, own_policy, secret))


def _check_commits(pair: Pair, hosts: Hosts) -> None:
    """A rank that cannot reach the hub loads what it has cached, which may be older than what the others load."""
    adapter = pair.target_source.adapter if isinstance(pair.target_source, AdaptedSource) else None
    own = [source and source.commit for source in (pair.target_source, pair.draft_source, adapter)]
    everyone = zip(*hosts.objects("the commits", None, own), strict=True)
    for role, commits in zip(("target", "drafter", "adapter"), everyone, strict=True):
        if len(found := sorted(set(filter(None, commits)))) > 1:
            raise RankError(
                f"the ranks loaded different commits of the {role} ({', '.join(found)}); "
                "pin one with revision or draft_revision, or give every rank a copy in a folder"
            )


def _plan(pair: Pair, config: ResolvedConfig, mesh: Mesh) -> MemoryPlan:
    models = [model.state_dict() for model in (pair.target, pair.drafter) if model]
    tensors = [(name, tuple(tensor.shape), tensor.dtype) for model in models for name, tensor in model.items()]
    identity = tensors, config.proposer.taps, config.step_tokens, config.lookup, config.target.max_positions
    free = min(mesh.hosts.numbers("the models", identity, free_bytes(pair.device)))

    def measure(candidate: ResolvedConfig) -> Peaks:
        with mesh.watch:
            own = measure_peaks(pair, mesh, candidate)
        return Peaks(*(max(mesh.hosts.numbers("the peak memory", own=peak)) for peak in own))

    return plan_memory(config, free, measure)
