"""The engine's options, frozen and validated."""

import math
import os
import re
from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from typing import Any

from dflash import checks
from dflash.errors import OptionError

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_BATCH = 4096
MAX_RANKS = 1024
MAX_BLOCK_SIZE = 64  # a row's ancestors are the bits of one 64-bit word


@dataclass(frozen=True)
class KvCacheConfig:
    """The size and layout of the K/V pools. What is left out, the engine chooses."""

    max_bytes: int | None = None
    page_size: int | None = None
    kernel_page_size: int | None = None
    pool_ratio: Sequence[float] | None = None
    avg_seq_len: int | None = None
    prefix_caching: bool | None = None
    interleave: int | None = None

    def __post_init__(self) -> None:
        if isinstance(self.pool_ratio, Set):
            raise OptionError("pool_ratio must be a list in the order of the pools; a set has no order")
        checks.store(
            self,
            max_bytes=checks.optional_integer("max_bytes", self.max_bytes, 1, 2**62),
            page_size=checks.optional_integer("page_size", self.page_size, 1, 65536),
            kernel_page_size=checks.optional_integer("kernel_page_size", self.kernel_page_size, 1, 65536),
            avg_seq_len=checks.optional_integer("avg_seq_len", self.avg_seq_len, 1),
            interleave=checks.optional_integer("interleave", self.interleave, 1, 65536),
            pool_ratio=None if self.pool_ratio is None else checks.items("pool_ratio", self.pool_ratio),
        )
        page, kernel_page = self.page_sizes
        if page % kernel_page:
            raise OptionError(f"kernel_page_size ({kernel_page}) must divide page_size ({page})")
        if page % (self.interleave or 1):
            raise OptionError(f"interleave ({self.interleave}) must divide page_size ({page})")
        if self.prefix_caching is not None:
            checks.flag("prefix_caching", self.prefix_caching)

    @property
    def page_sizes(self) -> tuple[int, int]:
        """The page size and the kernel page size, with their defaults."""
        unit = math.lcm(self.kernel_page_size or 1, self.interleave or 1)
        page = self.page_size or unit * math.ceil(16 / unit)
        return page, self.kernel_page_size or page


@dataclass(frozen=True)
class EngineOptions:
    """The keywords of `Engine`."""

    model: str = DEFAULT_TARGET
    draft: str | None = "auto"
    device: str = "auto"
    dtype: str = "auto"
    max_batch: int = 8
    max_seq_len: int | None = None
    block_size: int | None = None
    speculation: str = "auto"
    tree_size: int | None = None
    max_prefill_tokens: int = 2048
    kv_cache: KvCacheConfig = field(default_factory=KvCacheConfig)
    deterministic: bool = False
    tensor_parallel: int = 1
    context_parallel: int = 1

    def __post_init__(self) -> None:
        checks.store(
            self,
            model=_location("model", self.model),
            draft=None if self.draft is None else _location("draft", self.draft),
            device=str(self.device),
            dtype=checks.choice(
                "dtype", str(self.dtype).removeprefix("torch."), ("auto", "float32", "bfloat16", "float16")
            ),
            max_batch=checks.integer("max_batch", self.max_batch, 1, MAX_BATCH),
            max_seq_len=checks.optional_integer("max_seq_len", self.max_seq_len, 2),
            block_size=checks.optional_integer("block_size", self.block_size, 2, MAX_BLOCK_SIZE),
            speculation=checks.choice("speculation", self.speculation, ("auto", "chain", "tree")),
            tree_size=checks.optional_integer("tree_size", self.tree_size, 2, MAX_BLOCK_SIZE),
            max_prefill_tokens=checks.integer("max_prefill_tokens", self.max_prefill_tokens, 1),
            tensor_parallel=checks.integer("tensor_parallel", self.tensor_parallel, 1, MAX_RANKS),
            context_parallel=checks.integer("context_parallel", self.context_parallel, 1, MAX_RANKS),
        )
        if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9]\d?))?", self.device):
            raise OptionError(f"device must be auto, cpu, cuda or cuda:N, not {self.device!r}")
        if not isinstance(self.kv_cache, KvCacheConfig):
            raise OptionError(f"kv_cache must be a KvCacheConfig, not {self.kv_cache!r}")
        if self.speculation == "chain" and self.tree_size is not None:
            raise OptionError("tree_size needs speculation='tree' or 'auto', not 'chain'")
        if checks.flag("deterministic", self.deterministic) and (self.speculation == "tree" or self.tree_size):
            raise OptionError("deterministic=True cannot be promised with trees; use speculation='chain'")
        if self.deterministic and self.ranks > 1:
            raise OptionError("deterministic=True cannot be promised with tensor_parallel or context_parallel")
        if self.context_parallel > 1 and (self.speculation == "tree" or self.tree_size):
            raise OptionError("context_parallel cannot verify trees; use speculation='auto' or 'chain'")

    @property
    def ranks(self) -> int:
        """The processes that run one engine together."""
        return self.tensor_parallel * self.context_parallel


def _location(name: str, value: Any) -> str:
    if isinstance(value, os.PathLike):
        return os.path.abspath(value)  # a path object is never a hub id
    if not isinstance(value, str) or not value.strip():
        raise OptionError(f"{name} must be a hub id or a folder, not {value!r}")
    return value
