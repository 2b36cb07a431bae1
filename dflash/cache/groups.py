"""A cache group is the layers whose cached state has one life cycle. Each group gets a pool of its own."""

from dataclasses import dataclass
from enum import Enum, auto

ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}


class CacheKind(Enum):
    FULL_ATTENTION = auto()  # K/V of every token
    SLIDING_WINDOW = auto()  # K/V of the last `window` tokens
    RECURRENT = auto()  # one state of a fixed size, which stands for all tokens so far


class CacheOwner(Enum):
    TARGET = auto()
    PROPOSER = auto()


@dataclass(frozen=True)
class CacheGroup:
    name: str  # as `stats()`, `dflash plan` and the metrics show it
    kind: CacheKind
    owner: CacheOwner
    layers: int
    dtype: str
    kv_heads: int = 0
    head_dim: int = 0
    window: int | None = None
    ranks: int = 1  # context-parallel ranks, which each hold a part of the tokens
    state_bytes: int = 0  # of a recurrent group's state, or of one that a proposer keeps for each page
    fp8: bool = False  # K/V are stored in FP8, and `dtype` is that of the queries and results

    @property
    def is_paged(self) -> bool:
        return self.kind is not CacheKind.RECURRENT

    def page_bytes(self, tokens: int) -> int:
        """Returns one rank's bytes of a page that covers `tokens`. A recurrent group's page is one whole state."""
        if not self.is_paged:
            return self.state_bytes
        item_bytes = 1 if self.fp8 else ITEM_BYTES[self.dtype]
        return tokens // self.ranks * self.layers * 2 * self.kv_heads * self.head_dim * item_bytes + self.state_bytes
