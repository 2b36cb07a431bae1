"""The engine's options, frozen and validated. Each is declared once: its keyword, flag and config key follow.

Which of them work together is decided in `engine/resolve.py`.
"""

import math
import os
import re
from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Any

from dflash import checks
from dflash.checks import option
from dflash.errors import OptionError

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOOKUP = "lookup"  # as `draft`, it stands for no drafter model, but copies from the text
MAX_BATCH = 4096
MTP = "mtp"  # as `draft`, it stands for the target's own head for multi-token prediction
MAX_RANKS = 1024
MAX_BLOCK_SIZE = 64  # a row's ancestors are the bits of one 64-bit word
_MAX_PAGE = 65536


def _ordered_list(name: str, value: Any) -> tuple[Any, ...]:
    if isinstance(value, Set):
        raise OptionError(f"{name} must be a list in the order of the pools; a set has no order")
    return checks.items(name, value)


@dataclass(frozen=True)
class KvCacheConfig:
    """The size and layout of the KV cache's pools. What is left out, the engine chooses."""

    max_bytes: int | None = option(None, "The size of all pools together.", checks.integer, 1, 2**62)
    page_size: int | None = option(None, "Tokens in a unit of allocation.", checks.integer, 1, _MAX_PAGE)
    kernel_page_size: int | None = option(
        None, "Tokens in an entry of the page table; it divides the page size.", checks.integer, 1, _MAX_PAGE
    )
    pool_ratio: Sequence[float] | None = option(None, "Each pool's share of the bytes, such as 0.8,0.2.", _ordered_list)
    avg_seq_len: int | None = option(None, "The typical length of a request, for sizing the pools.", checks.integer, 1)
    prefix_caching: bool | None = option(None, "Reuse the KV cache of a prefix that was seen before.", checks.flag)
    interleave: int | None = option(
        None,
        "With --context-parallel, the run of tokens that one rank holds. Default: 1.",
        checks.integer,
        1,
        _MAX_PAGE,
    )
    dtype: str | None = option(
        None,
        "fp8 halves the KV cache, and changes the text. Default: auto, the model's type.",
        checks.choice,
        ("auto", "fp8"),
    )

    def __post_init__(self) -> None:
        checks.check_options(self)
        page, kernel_page = self.page_sizes
        if page % kernel_page:
            raise OptionError(f"kernel_page_size ({kernel_page}) must divide page_size ({page})")
        if page % (self.interleave or 1):
            raise OptionError(f"interleave ({self.interleave}) must divide page_size ({page})")

    @property
    def page_sizes(self) -> tuple[int, int]:
        """The page size and the kernel page size, with their defaults."""
        unit = math.lcm(self.kernel_page_size or 1, self.interleave or 1)
        page = self.page_size or unit * math.ceil(16 / unit)
        return page, self.kernel_page_size or page


_DEFAULT_CACHE = KvCacheConfig()


def _location(name: str, value: Any) -> str:
    if isinstance(value, os.PathLike):
        return os.path.abspath(value)  # a path object is never a hub id
    if not isinstance(value, str) or not value.strip():
        raise OptionError(f"{name} must be a hub id or a folder, not {value!r}")
    return value


def checked_revision(name: str, value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[^\s\0/]\S*", value) or ".." in value:
        raise OptionError(f"{name} must be a branch, a tag or a commit, not {value!r}")
    return value


def _device(name: str, value: Any) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9]\d?))?", str(value)):
        raise OptionError(f"{name} must be auto, cpu, cuda or cuda:N, not {str(value)!r}")
    return str(value)


def _dtype(name: str, value: Any) -> str:
    return checks.choice(name, str(value).removeprefix("torch."), ("auto", "float32", "bfloat16", "float16"))


def _stands_for(word: str, draft: str | None) -> bool:
    """A drafter's folder of that name goes first."""
    return draft == word and not os.path.isfile(os.path.join(word, "config.json"))


def means_lookup(draft: str | None) -> bool:
    return _stands_for(LOOKUP, draft)


def means_mtp(draft: str | None) -> bool:
    return _stands_for(MTP, draft)


def _kv_cache(name: str, value: Any) -> KvCacheConfig:
    if not isinstance(value, KvCacheConfig):
        raise OptionError(f"{name} must be a KvCacheConfig, not {value!r}")
    return value


@dataclass(frozen=True)
class EngineOptions:
    """The keywords of `Engine` and `AsyncEngine`. A new field goes last, since callers may pass them by position."""

    model: str = option(
        DEFAULT_TARGET, f"The target: a hub id or a folder. Default: {DEFAULT_TARGET}.", _location, is_location=True
    )
    draft: str | None = option(
        "auto",
        "The drafter: a hub id, a folder, "
        "mtp (the target's own head), lookup (copies from the text), or auto (default).",
        _location,
        is_location=True,
        none_help="Decode plainly.",
    )
    device: str = option("auto", "auto (default), cpu, cuda or cuda:N.", _device)
    dtype: str = option("auto", "auto (default), float32, bfloat16 or float16.", _dtype)
    max_batch: int = option(8, "The most requests that run at once.", checks.integer, 1, MAX_BATCH)
    max_seq_len: int | None = option(None, "The most tokens in a prompt and its answer together.", checks.integer, 2)
    block_size: int | None = option(
        None, "The anchor and its drafts. Default: the drafter's own.", checks.integer, 2, MAX_BLOCK_SIZE
    )
    speculation: str = option("auto", "auto, chain or tree.", checks.choice, ("auto", "chain", "tree"))
    tree_size: int | None = option(
        None, "Rows verified for each request with a tree.", checks.integer, 2, MAX_BLOCK_SIZE
    )
    max_prefill_tokens: int = option(2048, "The chunk size of chunked prefill, in tokens.", checks.integer, 1)
    kv_cache: KvCacheConfig = option(_DEFAULT_CACHE, None, _kv_cache)
    deterministic: bool = option(False, "Batch-invariant: the same bits whatever the batch.", checks.flag)
    tensor_parallel: int = option(1, "Ranks that share the weights.", checks.integer, 1, MAX_RANKS)
    context_parallel: int = option(1, "Ranks that share the target's KV cache.", checks.integer, 1, MAX_RANKS)
    trust_special_tokens: bool = option(
        False, "Read a control token's spelling inside a message as that token, and not as text.", checks.flag
    )
    draft_quantization: str | None = option(
        "auto",
        "fp8, int8 (on a CPU), or auto (default): under --speculation auto, the one that is faster here, if any.",
        checks.choice,
        ("auto", "fp8", "int8"),
        none_help="Run the drafter as it is stored.",
    )
    revision: str | None = option(
        None, "The target's branch, tag or commit on the hub. Default: main.", checked_revision
    )
    draft_revision: str | None = option(None, "The drafter's branch, tag or commit on the hub.", checked_revision)
    adapter: str | None = option(
        None, "A PEFT LoRA adapter to merge into the target: a hub id or a folder.", _location, is_location=True
    )
    quantization: str | None = option(
        None,
        "fp8 rounds the target's 16-bit layers as they load. A quantised checkpoint needs no option.",
        checks.choice,
        ("fp8",),
    )
    lookup: bool | None = option(
        None, "Beside a drafter, also draft copies from the text. Default: under --speculation auto.", checks.flag
    )
    sampled_drafts: bool | None = option(
        None, "Draft with a sampled request's temperature and noise. Default: under --speculation auto.", checks.flag
    )

    def __post_init__(self) -> None:
        checks.check_options(self)
        if self.lookup is False and means_lookup(self.draft):
            raise OptionError("draft='lookup' has nothing to draft with under lookup=False; leave one of them out")
        if self.speculation == "chain" and self.tree_size is not None:
            raise OptionError("tree_size needs speculation='tree' or 'auto', not 'chain'")

    @property
    def ranks(self) -> int:
        """The processes that run one engine together."""
        return self.tensor_parallel * self.context_parallel
