"""Opens an engine for each candidate, times it, and keeps the result."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from dflash import __version__, known
from dflash.config import EngineOptions
from dflash.engine.engine import Engine
from dflash.engine.startup import release_gpu_memory
from dflash.errors import CheckpointError, InternalError, OptionError, PromptError
from dflash.eval.answers import OTHER_PRECISION, SAME_PRECISION, cut_short, degenerated, divergence
from dflash.eval.digest import digest
from dflash.eval.fingerprint import checkpoint_hash
from dflash.eval.settings import device_name
from dflash.eval.tokenized import TokenizedWorkload
from dflash.models.pair import Pair, PairSpec, placement
from dflash.models.tokenizer import Tokenizer
from dflash.parallel.hosts import Hosts
from dflash.parallel.world import join, world_size
from dflash.prompts import PromptRecord
from dflash.request import SamplingParams
from dflash.tune.candidate import LOSSY, PLAIN, Candidate, Settings, Timing, as_flags
from dflash.tune.saved import SavedTimings
from dflash.tune.search import WITHOUT_A_MODEL, Space
from dflash.tune.timing import time_workload

_CANNOT_RUN = OptionError, CheckpointError, InternalError, torch.OutOfMemoryError


class Trials:
    """The `Timer` of a search. Under `torchrun` every rank has one, and all take the first rank's timings.

    `options_of` gives the engine's options under a candidate's settings. Whatever is wrong with the target, a named
    drafter or the prompts is refused here, before anything is timed.
    """

    def __init__(
        self,
        options_of: Callable[[Settings], EngineOptions],
        space: Space,
        prompts: Sequence[PromptRecord],
        params: SamplingParams,
        thinking: bool | None = None,
        raw: bool = False,
        log: Callable[[str], None] = lambda line: None,
    ) -> None:
        self._options_of, self._log = options_of, log
        self._hosts = join().hosts if world_size() > 1 else Hosts()
        self.options = options_of(PLAIN)
        self._hosts.together("reading the models", lambda: self._prepare(space, prompts, params, thinking, raw))
        self.ranked: list[Candidate] = []
        self.skipped: list[Candidate] = []
        self.saved: SavedTimings | None = None
        self._results: list[Candidate] = []  # of each trial, so with one timing at most
        self._earlier: list[Candidate] = []  # those of an interrupted search that this one has yet to reach
        self._tried: set[EngineOptions] = set()
        self._loaded: dict[tuple[str | None, str | None], Pair] = {}  # one at most, by drafter and quantization

    def save_to(self, path: Path | None, resume: bool) -> None:
        if self._hosts.group.rank == 0:
            self.saved = SavedTimings(path, self._job)
        earlier = self._hosts.together("resuming", lambda: self.saved.read() if self.saved and resume else [])
        self._earlier = self._of_first_rank(earlier)

    def time(self, settings: Settings) -> None:
        if (options := self._options_of(settings)) not in self._tried:
            self._tried.add(options)
            candidate = self._trial(settings, [other.identity for other in self.ranked])
            if candidate.skipped or candidate.timings:
                (self.skipped if candidate.skipped else self.ranked).append(candidate)

    def time_again(self, candidate: Candidate) -> None:
        again = self._trial(candidate.settings, [])
        candidate.timings += again.timings
        if again.skipped:
            self.ranked.remove(candidate)
            self.skipped.append(again)

    def _prepare(
        self, space: Space, prompts: Sequence[PromptRecord], params: SamplingParams, thinking: bool | None, raw: bool
    ) -> None:
        dtype, device = placement(self.options)
        self.hardware = f"{device_name(device)} in {str(dtype).removeprefix('torch.')}"
        spec = PairSpec.from_options(self.options)
        assert spec.target_source is not None
        named = [draft for draft in space.drafts if draft not in ("auto", *WITHOUT_A_MODEL)]
        sources = [PairSpec.from_options(self._options_of(space.defaults(draft))).draft_source for draft in named]
        if thinking is None and not raw:
            pairs = [*map(known.by_drafter, named), known.by_target(self.options.model)]
            thinking = next((pair.thinking for pair in pairs if pair), None)
        tokenizer = Tokenizer.load(spec.target_source).trusting(self.options.trust_special_tokens)
        limit = self.options.max_seq_len or spec.target.max_positions
        self.workload = TokenizedWorkload(prompts, params, tokenizer, limit, thinking, raw)
        if len(self.workload.hashes) < 2:
            raise PromptError("tune needs at least 2 prompts, for its intervals")
        self._longest = min(self.workload.longest, limit)
        self._job: dict[str, Any] = {
            "the target": checkpoint_hash(spec.target_source),
            "the drafters": [source and checkpoint_hash(source) for source in sources],
            "the prompts": [self.workload.hashes, [turn.token_ids for turn in self.workload.first_turns]],
            "the sampling options": self.workload.settings,
            "the engine's options": asdict(self.options),
            "the machine": [self.hardware, torch.get_num_threads(), torch.__version__, __version__],
        }

    def _trial(self, settings: Settings, known_identities: list[str]) -> Candidate:
        """Returns the result that an interrupted search saved, or else makes and saves it."""
        if result := next((one for one in self._earlier if one.settings == settings), None):
            self._earlier.remove(result)
        else:
            result = self._of_first_rank(self._measure(settings, known_identities))
            if result.skipped and settings == PLAIN:
                raise OptionError(f"plain decoding, which all else is measured against, cannot run: {result.skipped}")
            if self.saved:
                self.saved.write([*self._results, result, *self._earlier])
        self._results.append(result)
        if result.timings and not result.skipped:
            self._log(f"{as_flags(settings)}: {self.options.max_batch * result.rate:,.1f} tokens/s")
        return replace(result, timings=list(result.timings))

    def _measure(self, settings: Settings, known_identities: list[str]) -> Candidate:
        """Returns a candidate with no timing if the settings resolve to an engine that is known already."""
        candidate = Candidate(settings)
        try:
            with self._engine(settings) as engine:
                config = engine.core.config
                candidate.identity = self._of_first_rank(_identity(engine, settings))
                candidate.block_size = config.block_size if engine.pair.drafter else engine.block_size
                if candidate.identity not in known_identities:
                    self._require_room(engine)
                    candidate.timings.append(time_workload(engine, self.workload))
        except _CANNOT_RUN as error:
            candidate.skipped = str(error)
        if candidate.timings and self.ranked:
            candidate.skipped = _fault_of_answers(self.ranked[0].timings[0], candidate)
        return candidate

    def _engine(self, settings: Settings) -> Engine:
        """Keeps the last weights that were loaded, and frees them before it loads others."""
        options = self._options_of(settings)
        key = options.draft, options.quantization
        if key not in self._loaded:
            self._loaded.clear()
            release_gpu_memory()
        pair = self._loaded.get(key) or self._hosts.together("reading the pair", lambda: PairSpec.from_options(options))
        engine = Engine.from_options(options, pair)
        self._loaded[key] = engine.pair
        return engine

    def _require_room(self, engine: Engine) -> None:
        if (batch := engine.options.max_batch) < self.options.max_batch:
            raise OptionError(f"the memory holds a batch of only {batch}")
        if engine.max_seq_len < self._longest:
            raise OptionError(f"the memory holds {engine.max_seq_len:,} tokens, and a request has {self._longest:,}")

    def _of_first_rank(self, value: Any) -> Any:
        return self._hosts.objects("the search", None, value)[0]


def _identity(engine: Engine, settings: Settings) -> str:
    resolved = vars(engine.core.config) | {"options": None, "leaner_proposer": None}
    drafter = engine.pair.draft_source
    return digest(repr([resolved, drafter and drafter.name, [settings.get(key) for key in LOSSY]]))


def _fault_of_answers(plain: Timing, candidate: Candidate) -> str | None:
    """Garbage is easy to draft, so a broken candidate could be the fastest. These are the gate's rules."""
    pairs = list(zip(plain.answers, candidate.timings[0].answers, strict=True))
    if stuck := degenerated(pairs):
        return f"{len(stuck)} of its answers degenerated into repetition"
    if short := cut_short(pairs):
        return f"{len(short)} of its answers end far sooner than those of plain decoding"
    if parting := divergence(pairs, OTHER_PRECISION if candidate.changes_text else SAME_PRECISION):
        return f"its texts leave those of plain decoding far beyond rounding ({parting})"
    return None
