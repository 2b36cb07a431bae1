"""Resolves options against a pair and a device. Every combination that the engine refuses is in the table here."""

from dataclasses import replace
from enum import Enum

import torch

from dflash.config import MAX_BLOCK_SIZE, EngineOptions, means_lookup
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
from dflash.speculation.shapes import LOOKUP_ROWS, PLAIN, StepShape, adaptive_shapes, most_rows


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
    leaner, is_given = None, proposer is not None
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
    lookup = bool(options.lookup) if is_given else _uses_lookup(options, proposer)
    if not proposer.max_depth:
        features -= {Feature.TREES, Feature.FP8_DRAFTER, Feature.INT8_DRAFTER}
    _require_supported(features)
    shapes = _shapes(options, proposer, features, lookup, on_cpu=device.type == "cpu")
    if options.sampled_drafts and not proposer.max_depth:
        raise OptionError("sampled_drafts=True needs a drafter's probabilities, and there is no drafter; leave it out")
    sampled_drafts = _is_on(options.sampled_drafts, options, proposer)
    config = ResolvedConfig(options, target, proposer, shapes, dtype, device, leaner, lookup, sampled_drafts)
    config.cache_planner()  # refuses bad sizes
    return config


def check_options(options: EngineOptions) -> None:
    """Refuses what the options alone rule out, before any model is looked at."""
    _require_supported(_features_of_options(options))


def proposer_for(options: EngineOptions, draft: DraftSpec | None) -> ProposerSpec:
    if draft is None or means_lookup(options.draft):
        return NULL_PROPOSER
    block_size, kind = options.block_size or draft.block_size, options.draft_quantization
    spec = DFlashProposerSpec(draft, block_size, kind == "fp8", options.tensor_parallel, int8=kind == "int8")
    if isinstance(draft, MtpSpec):
        return MtpProposerSpec(**vars(spec), copies_layer=not (draft.stack.quantization or options.quantization))
    return spec


def _uses_lookup(options: EngineOptions, proposer: ProposerSpec) -> bool:
    if means_lookup(options.draft):
        if options.draft_quantization not in (None, "auto"):
            raise OptionError("draft='lookup' has no weights to quantise; leave out draft_quantization")
        return True
    if options.lookup and not proposer.max_depth:
        raise OptionError("lookup=True is for use beside a drafter; to draft with lookup alone, pass draft='lookup'")
    return _is_on(options.lookup, options, proposer)


def _is_on(switch: bool | None, options: EngineOptions, proposer: ProposerSpec) -> bool:
    """A help for the drafter is on by default only where `emitted` may change for speed."""
    if switch is None:
        return proposer.max_depth > 0 and options.speculation == "auto" and not options.deterministic
    return switch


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


def _shapes(
    options: EngineOptions, proposer: ProposerSpec, features: set[Feature], lookup: bool, on_cpu: bool
) -> tuple[StepShape, ...]:
    chain_rows = proposer.max_depth + 1
    if chain_rows == 1:
        return _shapes_of_lookup(options, on_cpu) if lookup else (PLAIN,)
    if options.speculation == "chain" or (options.deterministic and Feature.TREES not in features):
        return (StepShape(chain_rows),)
    tree_rows = options.tree_size or MAX_BLOCK_SIZE
    if not lookup:  # a copy fills any rows that are left
        tree_rows = min(tree_rows, most_rows(proposer.max_depth, proposer.max_children))
    if options.speculation == "tree" or options.deterministic:
        return (StepShape(tree_rows, tree=True),)
    if _conflict(features | {Feature.TREES}):
        return adaptive_shapes(max(chain_rows, LOOKUP_ROWS) if lookup else chain_rows, None, on_cpu)
    return adaptive_shapes(chain_rows, tree_rows, on_cpu)


def _shapes_of_lookup(options: EngineOptions, on_cpu: bool) -> tuple[StepShape, ...]:
    """Lookup alone drafts one branch, so its tree is a chain, which both `block_size` and `tree_size` bound."""
    default = MAX_BLOCK_SIZE if options.speculation == "tree" else LOOKUP_ROWS
    rows = min(filter(None, (options.block_size, options.tree_size)), default=default)
    if options.speculation == "auto" and not options.deterministic:
        return adaptive_shapes(rows, None, on_cpu)
    return (StepShape(rows),)
