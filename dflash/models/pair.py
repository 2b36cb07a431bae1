"""A target with its drafter and tokenizer, on one device."""

import re
from dataclasses import dataclass, replace
from functools import cache

import psutil
import torch
from torch import nn

from dflash.config import EngineOptions, means_lookup, means_mtp
from dflash.errors import CheckpointError, NoDrafterError, OptionError
from dflash.models.drafters.dflash import Drafter
from dflash.models.drafters.mtp import MtpHead, lists_mtp_head, mtp_spec
from dflash.models.drafters.spec import DraftSpec, draft_spec
from dflash.models.linear import Linear
from dflash.models.loading.checkpoint import in_dtype, load_weights, random_weights, stored_tensors
from dflash.models.loading.even_routing import even_out_routing
from dflash.models.loading.lora import Adapter
from dflash.models.loading.mtp_source import MtpSource
from dflash.models.loading.slices import Shard
from dflash.models.loading.source import Source
from dflash.models.loading.target_source import AdaptedSource, known_pair, open_target, target_config
from dflash.models.quant.config import Scheme, on_loading
from dflash.models.quant.host_embedding import CROWDED_BYTES, move_embedding_to_host
from dflash.models.quant.modules import SchemeOf, quantize_modules, uses_fp8_cores
from dflash.models.spec import ModelSpec, target_spec
from dflash.models.target import Target
from dflash.models.tensor_parallel import ShardedTarget, draft_part, sharded_drafter, target_part
from dflash.models.tokenizer import Tokenizer
from dflash.ops.dispatch import drafter_dtype, has_bfloat16, has_kernels
from dflash.ops.packed import pack
from dflash.ops.quant import keep_dequantized
from dflash.ops.quant_weight import QuantWeight
from dflash.parallel.group import ALONE, Group
from dflash.parallel.world import own_gpu


@dataclass(frozen=True)
class Pair:
    target: Target
    drafter: Drafter | MtpHead | None
    tokenizer: Tokenizer
    ranks: Group = ALONE  # among which the weights are divided; the models' specs are those of this rank's part
    target_source: Source | None = None
    draft_source: Source | None = None
    quantization: str | None = None  # the option that it was loaded with

    @property
    def device(self) -> torch.device:
        return self.target.device

    @property
    def dtype(self) -> torch.dtype:
        return self.target.dtype


@dataclass(frozen=True)
class PairSpec:
    """A pair's shapes. Without sources, its weights are random."""

    target: ModelSpec
    draft: DraftSpec | None
    target_source: Source | None = None
    draft_source: Source | None = None
    base: ModelSpec | None = None  # with an adapter, the target's shape before it is merged
    edited: frozenset[str] = frozenset()  # the tensors that the adapter changes
    quantization: str | None = None  # the option of that name

    @classmethod
    def from_options(cls, options: EngineOptions) -> "PairSpec":
        spec = cls.read(options.model, options.draft, options.revision, options.draft_revision, options.adapter)
        return spec.under(options)

    def under(self, options: EngineOptions) -> "PairSpec":
        """Takes in the options that change how the weights are held."""
        return replace(self, quantization=options.quantization or self.quantization)

    @classmethod
    def read(
        cls,
        model: str,
        draft: str | None,
        revision: str | None = None,
        draft_revision: str | None = None,
        adapter: str | None = None,
    ) -> "PairSpec":
        """Reads and checks the configs. No weights are downloaded but an adapter's."""
        if means_lookup(draft):
            draft = None
        if draft is None and draft_revision is not None:
            raise OptionError("draft_revision is given, but there is no drafter; leave it out")
        source = open_target(model, revision, adapter)
        config = target_config(source)
        target, base, edited = target_spec(config, source.label), None, frozenset[str]()
        if isinstance(source, AdaptedSource):
            lora = Adapter(source.adapter, target)
            target, base, edited = lora.spec, target, frozenset(lora.edits)
            with torch.device("meta"):
                lora.check(stored_tensors(Target(target), each_expert=True))
        if draft is None:
            return cls(target, None, source, None, base, edited)
        if means_mtp(draft):
            if draft_revision is not None:
                raise OptionError("the MTP head is part of the target, which revision pins; leave out draft_revision")
            head, files = mtp_spec(config, target, source.label), MtpSource(source)
            if not (files.holds_head() if files.has_weights() else lists_mtp_head(config)):
                raise CheckpointError(
                    f"{source.label} has no MTP head: no tensor is named mtp.layers.*. `transformers` drops them "
                    "when it saves a model; use another draft (--draft), or copy them over from the base"
                )
            return cls(target, head, source, files, base, edited)
        if draft == "auto":
            if (published := known_pair(source)) is None:
                own_head = "take its own head with draft='mtp', " if lists_mtp_head(config) else ""
                raise NoDrafterError(
                    f"no drafter is known for {model}: pass one with draft= (--draft), train one with `dflash train`, "
                    f"{own_head}copy from the text with draft='lookup', or decode plainly with draft=None (--no-draft)",
                    lists_mtp_head(config),
                )
            draft = published.drafter
        drafts = Source(draft, "drafter", draft_revision)
        return cls(target, draft_spec(drafts.json("config.json"), target, drafts.label), source, drafts, base, edited)

    def part(self, ranks: int) -> "PairSpec":
        """The shapes on each of so many tensor-parallel ranks."""
        return replace(self, target=target_part(self.target, ranks), draft=self.draft and draft_part(self.draft, ranks))

    def on_meta(self, ranks: Group = ALONE) -> tuple[Target, Drafter | MtpHead | None]:
        """The models without storage, or this rank's part of them, in the formats that the config foretells."""
        target, drafter = self._plain(ranks)
        if self.target.quantization or self.quantization:
            self._quantize(target, drafter, ranks)
        return target, drafter

    def _quantize(self, target: Target, drafter: nn.Module | None, ranks: Group, fp8_cores: bool = False) -> None:
        """An MTP head is stored as its target is, and a drafter never is."""
        for module in (target, drafter):
            if isinstance(module, Target | MtpHead):
                quantize_modules(module, self._foretold(), ranks.size, fp8_cores)

    def is_crowded(self, dtype: torch.dtype, device: torch.device, ranks: Group, free: int | None = None) -> bool:
        """Tells whether the target's embedding is to stay in the host's memory, on a GPU with `free` bytes."""
        if self.target.tied or not (self.target.quantization or self.quantization) or not has_kernels(device):
            return False
        if free is None:
            free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
            free -= torch.cuda.memory_allocated(device)
        return free - _weight_bytes(dtype, *self.on_meta(ranks)) < CROWDED_BYTES

    def _foretold(self) -> SchemeOf:
        """A layer's first expert stands for all, which spares matching each against a long list of names."""
        config = self.target.quantization
        said = cache(config.scheme_of) if config else None

        def scheme_of(module: str) -> Scheme | None:
            is_stored = f"{module}.weight" not in self.edited
            stored = said(re.sub(r"experts\.\d+", "experts.0", module)) if said and is_stored else None
            return stored or (on_loading(module) if self.quantization else None)

        return scheme_of

    def _plain(self, ranks: Group = ALONE) -> tuple[Target, Drafter | MtpHead | None]:
        with torch.device("meta"):
            target = Target(self.target) if ranks.alone else ShardedTarget(self.target, ranks)
            return target, sharded_drafter(self.draft, ranks) if self.draft else None

    def build(self, dtype: torch.dtype, device: torch.device, ranks: Group = ALONE) -> Pair:
        tokenizer = Tokenizer.load(self.target_source, self.target.vocab_size) if self.target_source else Tokenizer()
        stored = replace(self, draft=self.draft and as_stored(self.draft, self.draft_source))
        if device.type == "cpu":
            _check_memory(dtype, *stored.on_meta(ranks))
        target, drafter = stored._plain(ranks)
        wholes = (target, drafter) if ranks.alone else stored._plain()
        if stored.is_crowded(dtype, device, ranks):
            move_embedding_to_host(target)
        if not self.target_source:
            self._quantize(target, drafter, ranks, uses_fp8_cores(dtype, device))
        # The drafter is small, so its faults show before the target has been loaded.
        for seed, (module, source) in enumerate(((drafter, self.draft_source), (target, self.target_source))):
            own = drafter_dtype(dtype, device) if module is drafter else dtype
            if module and source:
                whole = wholes[module is drafter]
                shard = Shard(whole, ranks) if whole and whole.spec != module.spec else None
                adapter = (
                    Adapter(source.adapter, self.base) if isinstance(source, AdaptedSource) and self.base else None
                )
                load_weights(module, source, own, device, shard, adapter, self.quantization == "fp8")
            elif module:
                random_weights(module, own, device, seed)
            if isinstance(module, Drafter) and source:
                check_token_maps(module, source.label)
        if self.target.experts and not self.target_source:
            even_out_routing(target, drafter)
        if isinstance(drafter, Drafter):
            drafter.freeze()
        elif drafter:
            drafter.requires_grad_(False)
        if device.type == "cpu":
            _pack(target, drafter)
        sources = self.target_source, self.draft_source
        return Pair(target.requires_grad_(False), drafter, tokenizer, ranks, *sources, self.quantization)


def as_stored(draft: DraftSpec, source: Source | None) -> DraftSpec:
    """Beside a head of its own, the config does not tell whether a drafter stores an embedding or spare maps."""
    if not (draft.head_size and source):
        return draft
    names = source.tensor_names()
    maps = draft.token_maps or tuple(name for name in ("d2t", "t2d") if name in names)
    return replace(draft, own_embedding="embed_tokens.weight" in names, token_maps=maps)


def _weight_bytes(dtype: torch.dtype, *models: nn.Module | None) -> int:
    return sum(weight.nbytes for model in filter(None, models) for weight in in_dtype(model, dtype).parameters())


def _check_memory(dtype: torch.dtype, *models: nn.Module | None) -> None:
    """A GPU raises an error when it is full, where the system would kill the process."""
    needed = _weight_bytes(dtype, *models)
    if needed > (memory := psutil.virtual_memory().total):
        raise OptionError(
            f"the weights take {needed:,} bytes in {str(dtype).removeprefix('torch.')}, and this machine has "
            f"{memory:,}; use a GPU, a smaller dtype or a smaller model"
        )


def _pack(target: Target, drafter: nn.Module | None) -> None:
    """The copies may take half of the memory that is left."""
    spare_bytes = psutil.virtual_memory().available // 2
    for model, dtype in ((target, target.dtype), (drafter, drafter_dtype(target.dtype, target.device))):
        quantised = [module for module in model.modules() if isinstance(module, QuantWeight)] if model else []
        spare_bytes = keep_dequantized(quantised, dtype, spare_bytes)
    linears = [target.head]
    for model in filter(None, (target.layers, drafter)):
        linears += [m for name, m in model.named_modules() if isinstance(m, Linear) and name != "embed_tokens"]
    matrices = dict.fromkeys(matrix for linear in linears for matrix in linear.matrices())
    weights = [matrix.dense if isinstance(matrix, QuantWeight) else matrix for matrix in matrices]
    context = drafter.context_projection()[:1] if isinstance(drafter, Drafter) else ()
    pack([weight for weight in (*context, *weights) if weight is not None], spare_bytes)


def check_token_maps(drafter: Drafter, label: str) -> None:
    if drafter.d2t is None:
        return
    ids = drafter.token_ids(torch.arange(len(drafter.d2t), device=drafter.d2t.device)).sort().values
    inside = ids[0] >= 0 and ids[-1] < drafter.spec.stack.vocab_size
    if not inside or (drafter.t2d is not None and not torch.equal(ids, drafter.t2d.nonzero()[:, 0])):
        raise CheckpointError(f"{label}: d2t must hold offsets that lead to exactly the tokens that t2d marks")


def placement(options: EngineOptions) -> tuple[torch.dtype, torch.device]:
    """Resolves "auto": a GPU in bfloat16, or in float16 if it lacks that; without one, the CPU in float32."""
    device = torch.device(options.device.replace("auto", "cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda":
        found = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if (device.index or 0) >= found:
            raise OptionError(f"device is {options.device!r}, but torch sees {found} CUDA devices")
        device = torch.device("cuda", own_gpu() if device.index is None else device.index)
    auto = "float32" if device.type != "cuda" else "bfloat16" if has_bfloat16(device) else "float16"
    return getattr(torch, options.dtype.replace("auto", auto)), device
