"""An engine for DFlash speculative decoding."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dflash.config import KvCacheConfig
from dflash.errors import CheckpointError, DFlashError, OptionError, PromptError, RankError
from dflash.request import Completion, Piece, SamplingParams, TokenLogprobs, ToolCall, ToolCallDelta

if TYPE_CHECKING:
    from dflash.engine.async_engine import AsyncEngine
    from dflash.engine.engine import Engine

__version__ = "0.1.0"

__all__ = [
    "AsyncEngine",
    "CheckpointError",
    "Completion",
    "DFlashError",
    "Engine",
    "KvCacheConfig",
    "OptionError",
    "Piece",
    "PromptError",
    "RankError",
    "SamplingParams",
    "TokenLogprobs",
    "ToolCall",
    "ToolCallDelta",
]

# These names need torch, which takes seconds to import, so they load on first use.
_LAZY = {"AsyncEngine": "dflash.engine.async_engine", "Engine": "dflash.engine.engine"}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'dflash' has no attribute {name!r}")
