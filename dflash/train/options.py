"""The options of a training run, frozen and validated. None stands for a default that follows target and device."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dflash import checks
from dflash.config import DEFAULT_TARGET, MAX_BATCH, MAX_BLOCK_SIZE, EngineOptions, checked_revision
from dflash.errors import OptionError

SHAPE = ("layers", "intermediate_size", "heads", "kv_heads", "head_dim", "rope_theta", "taps", "mask_token_id")

_INTEGERS: dict[str, tuple[int, int | None]] = {
    "limit": (1, None),
    "max_tokens": (2, None),
    "answers_per_prompt": (1, 1000),
    "max_batch": (1, MAX_BATCH),
    "answer_workers": (1, 64),
    "block_size": (2, MAX_BLOCK_SIZE),
    "layers": (1, 256),
    "intermediate_size": (1, 2**20),
    "heads": (1, 1024),
    "kv_heads": (1, 1024),
    "head_dim": (2, 256),
    "mask_token_id": (0, None),
    "selector_rank": (1, 4096),
    "steps": (1, None),
    "batch_tokens": (8, 2**18),
    "batch_anchors": (1, 2**14),
    "accumulate": (1, 2**16),
    "seed": (0, 2**63 - 1),
    "held_out": (0, None),
    "evaluations": (1, 10**6),
}
_POSITIVE = {"rope_theta": 1e30, "gamma": 1e6, "seconds": 1e9, "learning_rate": 1}
_NOT_NEGATIVE = {"answer_seconds": 1e9, "checkpoint_seconds": 1e9, "weight_decay": 1, "warmup": 0.5, "long_share": 1}
_SWITCHES = ("raw", "thinking", "answers_only", "resume", "overwrite", "compile", "graph", "kernels")


@dataclass(frozen=True)
class TrainOptions:
    prompts: str | os.PathLike[str]
    out: Path
    model: str = DEFAULT_TARGET
    device: str = "auto"
    dtype: str = "auto"
    resume: bool = False
    overwrite: bool = False

    limit: int | None = None
    raw: bool = False
    thinking: bool | None = None
    max_tokens: int = 256
    answers_per_prompt: int = 1
    answers: Path | None = None
    answer_seconds: float | None = None
    answer_workers: int = 1
    answers_only: bool = False
    max_batch: int | None = None

    init: str | None = None
    block_size: int | None = None
    layers: int | None = None
    intermediate_size: int | None = None
    heads: int | None = None
    kv_heads: int | None = None
    head_dim: int | None = None
    rope_theta: float | None = None
    taps: Sequence[int] | None = None
    mask_token_id: int | None = None

    loss: str = "dpace"
    gamma: float | None = None
    steps: int | None = None
    seconds: float | None = None
    batch_tokens: int | None = None
    batch_anchors: int | None = None
    accumulate: int = 1
    learning_rate: float | None = None
    weight_decay: float = 0.1
    warmup: float = 0.02
    long_share: float = 0.1
    seed: int = 0

    held_out: int | None = None
    evaluations: int = 10
    checkpoint_seconds: float = 300
    compile: bool | None = None
    graph: bool = True
    kernels: bool = True

    revision: str | None = None
    adapter: str | None = None
    prompt_format: str | None = None
    encoding: str | None = None
    init_revision: str | None = None
    architecture: str | None = None
    selector_rank: int | None = None

    def __post_init__(self) -> None:
        engine = EngineOptions(
            model=self.model, device=self.device, dtype=self.dtype, revision=self.revision, adapter=self.adapter
        )
        checks.store(
            self, model=engine.model, adapter=engine.adapter, device=engine.device, out=_folder("out", self.out)
        )
        checks.store(self, dtype=checks.choice("dtype", engine.dtype, ("auto", "float32", "bfloat16")))
        checks.choice("loss", self.loss, ("dpace", "decay"))
        for name, value in list(vars(self).items()):
            if value is not None or getattr(TrainOptions, name, 0) is not None:
                checks.store(self, **{name: _checked(name, value)})
        if self.gamma is not None and self.loss != "decay":
            raise OptionError("gamma is for loss='decay' (--loss decay)")
        if self.raw and self.thinking is not None:
            raise OptionError("thinking is for the chat template, which raw leaves out")
        if self.init is None and self.init_revision is not None:
            raise OptionError("init_revision is given, but there is no drafter to start from; give init (--init)")
        if self.init is not None and (given := [name for name in SHAPE if getattr(self, name) is not None]):
            raise OptionError(f"the drafter given as init has its own shape; leave out {', '.join(given)}")

    @property
    def work(self) -> Path:
        """The folder that holds the checkpoint and, by default, the answers."""
        return self.out / "training"


def _checked(name: str, value: Any) -> Any:
    if name in _INTEGERS:
        return checks.integer(name, value, *_INTEGERS[name])
    if name in _POSITIVE or name in _NOT_NEGATIVE:
        return checks.number(name, value, 0, (_POSITIVE | _NOT_NEGATIVE)[name], above=name in _POSITIVE)
    if name in _SWITCHES:
        return checks.flag(name, value)
    if name == "taps":
        return [checks.integer("each of taps", tap, 0) for tap in checks.items(name, value)]
    if name == "architecture":
        return checks.choice(name, value, ("dflash", "dflash2"))
    if name == "init_revision":
        return checked_revision(name, value)
    if name == "answers":
        return _folder(name, value)
    if name == "init" and not (isinstance(value, str) and value.strip()):
        return os.path.abspath(_folder(name, value))
    if name == "prompts" and value is None:
        raise OptionError("prompts must be a file or the name of a data set, not None")
    return value


def _folder(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or not str(value).strip() or "\0" in str(value):
        raise OptionError(f"{name} must be a folder, not {value!r}")
    return Path(value).expanduser()
