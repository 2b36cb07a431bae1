"""The drafters that `draft="auto"` knows: their targets, and where known the thinking mode of each."""

import os
import re
from pathlib import Path, PurePath
from typing import NamedTuple

from dflash.config import DEFAULT_TARGET

DEFAULT_NAME = "default"  # stands for the folder below
DEFAULT_DRAFTER = str(Path(__file__).with_name("default_drafter"))


class KnownPair(NamedTuple):
    target: str
    drafter: str
    thinking: bool | None = None


_QWEN3_5_SIZES = ("4B", "9B", "27B", "35B-A3B", "122B-A10B", "397B-A17B")
_WITH_SPECULATORS = ("Qwen3-30B-A3B", "Qwen3-30B-A3B-Instruct-2507")
_FORMAT_WORDS = (
    r"fp8|nvfp4(a16)?|fp4|awq|gptq|int4|4-?bits?|w[48]a(4|8|16)|g\d+|quanti[sz]ed|dynamic|static|block|a?sym|gemm|kv"
    r"|bf16|mixed|autoround"
)
PAIRS = (
    *(KnownPair(f"Qwen/{name}", f"z-lab/{name}-DFlash-b16", thinking=False) for name in ("Qwen3-4B", "Qwen3-8B")),
    *(KnownPair(f"Qwen/Qwen3.5-{size}", f"z-lab/Qwen3.5-{size}-DFlash") for size in _QWEN3_5_SIZES),
    *(KnownPair(f"Qwen/Qwen3.6-{size}", f"z-lab/Qwen3.6-{size}-DFlash") for size in ("27B", "35B-A3B")),
    KnownPair("Qwen/Qwen3-Coder-30B-A3B-Instruct", "z-lab/Qwen3-Coder-30B-A3B-DFlash"),
    KnownPair("meta-llama/Llama-3.1-8B-Instruct", "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat"),
    KnownPair("Qwen/Qwen3.8-27B", "z-lab/Qwen3.8-27B-DFlash2"),
    *(KnownPair(f"Qwen/{name}", f"RedHatAI/{name}-speculator.dflash") for name in _WITH_SPECULATORS),
)


def by_target(model: str) -> KnownPair | None:
    """`model` is a hub id, or a folder that is named after one."""
    pairs = KnownPair(DEFAULT_TARGET, DEFAULT_DRAFTER), *PAIRS
    return next((pair for pair in pairs if _names(model, pair.target)), None)


def by_quantised_target(model: str) -> KnownPair | None:
    """Knows a quantised release of any owner by its base's name, which only words for a format may follow."""
    path = PurePath(model.lower())
    name = (path.parent.parent if path.parent.name == "snapshots" else path).name.split("--")[-1]
    for pair in (KnownPair(DEFAULT_TARGET, DEFAULT_DRAFTER), *PAIRS):
        owner, base = map(re.escape, pair.target.lower().split("/"))
        if re.fullmatch(rf"({owner}[-_]|meta-)?{base}([-_.]({_FORMAT_WORDS}))+", name):
            return pair
    return None


def names_a_format(model: str) -> bool:
    """Tells whether a name has a word that quantised releases use, such as `-FP8`."""
    return bool(re.search(rf"[-_.]({_FORMAT_WORDS})($|[-_.])", model.lower()))


def by_drafter(draft: str) -> KnownPair | None:
    """`draft` is a hub id, or a folder that is named after one."""
    return next((pair for pair in PAIRS if _names(draft, pair.drafter)), None)


def _names(location: str, hub_id: str) -> bool:
    """Another owner's repository of the same name is another model. A folder may be one on a trainer's machine."""
    folder = os.path.expanduser(location)
    if not (os.path.isdir(folder) or folder.startswith(("/", "./", "../"))):
        return location.lower() == hub_id.lower()
    path = PurePath(os.path.abspath(folder).lower())
    if path.parent.name == "snapshots":  # the hub's cache: models--OWNER--NAME/snapshots/COMMIT
        path = path.parent.parent
    owner, name = hub_id.lower().split("/")
    return path.name in (name, f"{owner}--{name}", f"{owner}_{name}", f"models--{owner}--{name}")
