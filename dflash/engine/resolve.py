"""Resolves options against a pair and a device. Every combination that the engine refuses is in the table here."""

from dataclasses import replace
from enum import Enum

import torch

from dflash.config import MAX_BLOCK_SIZE, EngineOptions
from dflash.errors import OptionError
from dflash.models.drafters.mtp import MtpSpec
from dflash.models.drafters.spec import DraftSpec
from dflash.models.spec import ModelSpec
from dflash.ops.dispatch import can_be_batch_invariant, has_fp8
from dflash.ops.int8 import has_int8
from dflash.runner.config import ResolvedConfig
from dflash.speculation.dflash import DFlashProposerSpec
from dflash.speculation.mtp import MtpProposerSpec
from dflash.speculation.proposer import NULL_PROPOSER, ProposerSpec
from dflash.speculation.shapes import PLAIN, StepShape, adaptive_shapes


class Feature(Enum):
    """Each value is the feature's name in messages and in the docs."""

    DETERMINISTIC = "deterministic=True"
    TREES = "trees"
    TENSOR_PARALLEL = "tensor_parallel"
    CONTEXT_PARALLEL = "context_parallel"
    HYBRID = "a target with recurrent layers"
    EXPERTS = "a target with experts"
    DFLASH2 = "a DFlash 2 drafter"
    VENDOR_GEMM = "the CPU or float32"
    FP8_DRAFTER = 'draft_quantization="fp8"'
    NO_FP8_CORES = "a GPU before Ada"
    INT8_DRAFTER = 'draft_quantization="int8"'
    NO_INT8_GEMM = "a GPU, or a CPU without FBGEMM"


_USE_CHAINS = "use speculation='auto' or 'chain'"
_LEAVE_IT_OFF = "leave deterministic off"

# What does not work together, and the advice to give. Any other combination is supported.
UNSUPPORTED: dict[tuple[Feature, Feature], str] = {
    (Feature.DETERMINISTIC, Feature.TENSOR_PARALLEL): _LEAVE_IT_OFF,
    (Feature.DETERMINISTIC, Feature.CONTEXT_PARALLEL): _LEAVE_IT_OFF,
    (
        Feature.DETERMINISTIC,
        Feature.VENDOR_GEMM,
    ): "it needs a CUDA device that runs the kernels, in bfloat16 or float16",
    (Feature.CONTEXT_PARALLEL, Feature.TREES): _USE_CHAINS,  # a tree's accepted rows would have to change ranks
    (Feature.FP8_DRAFTER, Feature.NO_FP8_CORES): "leave draft_quantization at auto",
    (Feature.INT8_DRAFTER, Feature.NO_INT8_GEMM): "leave draft_quantization at auto",
}

# An FP8 GEMM takes one more launch, to quantise its input. A smaller drafter does not read enough to make up for that.
_LEAST_FP8_BYTES = 256 * 2**20
_LEAST_INT8_BYTES = 16 * 2**20  # likewise on a CPU


def resolve(
    options: EngineOptions,
    target: ModelSpec,
    draft: DraftSpec | None,
    dtype: torch.dtype,
    device: torch.device,
    proposer: ProposerSpec | None = None,
) -> ResolvedConfig:
    """The specs are those of one rank's part. A `proposer` stands in for the one that the options choose."""
    leaner = None
    if proposer is None:
        proposer = proposer_for(options, draft)
        if isinstance(proposer, DFlashProposerSpec) and _has_quantised_head(target):
            proposer = replace(proposer, copies_head=False)
        if faster := _faster_quantised(proposer, options, dtype, device):
            proposer, leaner = faster, proposer
    features = _features_of_options(options) | _features_of_models(target, draft)
    if not can_be_batch_invariant(dtype, device):
        features.add(Feature.VENDOR_GEMM)
    if device.type == "cuda" and not has_fp8(device):
        features.add(Feature.NO_FP8_CORES)
    if Feature.INT8_DRAFTER in features and not has_int8(device):
        features.add(Feature.NO_INT8_GEMM)
    if not proposer.max_depth:
        features -= {Feature.TREES, Feature.FP8_DRAFTER, Feature.INT8_DRAFTER}
    _require_supported(features)
    config = ResolvedConfig(options, target, proposer, _shapes(options, proposer, features), dtype, device, leaner)
    config.cache_planner()  # refuses bad sizes
    return config


def check_options(options: EngineOptions) -> None:
    """Refuses what the options alone rule out, before any model is looked at."""
    _require_supported(_features_of_options(options))


def proposer_for(options: EngineOptions, draft: DraftSpec | None) -> ProposerSpec:
    if draft is None:
        return NULL_PROPOSER
    block_size, kind = options.block_size or draft.block_size, options.draft_quantization
    spec = DFlashProposerSpec(draft, block_size, kind == "fp8", options.tensor_parallel, int8=kind == "int8")
    if isinstance(draft, MtpSpec):
        return MtpProposerSpec(**vars(spec), copies_layer=not (draft.stack.quantization or options.quantization))
    return spec


def _has_quantised_head(target: ModelSpec) -> bool:
    return bool(target.quantization and not target.tied and target.quantization.scheme_of("lm_head"))


def _faster_quantised(
    proposer: ProposerSpec, options: EngineOptions, dtype: torch.dtype, device: torch.device
) -> ProposerSpec | None:
    """Only `speculation="auto"` may change `emitted` for speed: the other modes measure the drafter as it is stored."""
    is_allowed = options.draft_quantization == options.speculation == "auto" and not options.deterministic
    if not (isinstance(proposer, DFlashProposerSpec) and is_allowed):
        return None
    fp8, int8 = replace(proposer, fp8=True), replace(proposer, int8=True)
    if dtype == torch.float32:
        return int8 if int8.extra_bytes >= _LEAST_INT8_BYTES and has_int8(device) else None
    return fp8 if fp8.extra_bytes >= _LEAST_FP8_BYTES and has_fp8(device) else None


def _features_of_options(options: EngineOptions) -> set[Feature]:
    present = {
        Feature.DETERMINISTIC: options.deterministic,
        Feature.TREES: options.speculation == "tree" or options.tree_size is not None,
        Feature.TENSOR_PARALLEL: options.tensor_parallel > 1,
        Feature.CONTEXT_PARALLEL: options.context_parallel > 1,
        Feature.FP8_DRAFTER: options.draft_quantization == "fp8",
        Feature.INT8_DRAFTER: options.draft_quantization == "int8",
    }
    return {feature for feature, is_present in present.items() if is_present}


def _features_of_models(target: ModelSpec, draft: DraftSpec | None) -> set[Feature]:
    present = {Feature.HYBRID: target.delta, Feature.EXPERTS: target.experts, Feature.DFLASH2: draft and draft.dflash2}
    return {feature for feature, is_present in present.items() if is_present}


def _conflict(features: set[Feature]) -> tuple[Feature, Feature] | None:
    return next((pair for pair in UNSUPPORTED if features.issuperset(pair)), None)


def _require_supported(features: set[Feature]) -> None:
    if pair := _conflict(features):
        raise OptionError(f"{pair[0].value} is not supported with {pair[1].value}; {UNSUPPORTED[pair]}")


def _shapes(options: EngineOptions, proposer: ProposerSpec, features: set[Feature]) -> tuple[StepShape, ...]:
    chain_rows = proposer.max_depth + 1
    if chain_rows == 1:
        return (PLAIN,)
    if options.speculation == "chain" or (options.deterministic and Feature.TREES not in features):
        return (StepShape(chain_rows),)
    paths = sum(proposer.max_children**depth for depth in range(chain_rows))
    tree_rows = min(options.tree_size or MAX_BLOCK_SIZE, paths)
    if options.speculation == "tree" or options.deterministic:
        return (StepShape(tree_rows, tree=True),)
    return adaptive_shapes(chain_rows, None if _conflict(features | {Feature.TREES}) else tree_rows)
