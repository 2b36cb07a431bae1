"""Compares replayed steps with the live run, and with replays that use other taps or a shorter context."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from dflash.engine.engine import Engine
from dflash.eval.doctor.replay import AS_THE_PAIR, Case, Counts, Precision, Replay, Taps
from dflash.models.drafters.mtp import MtpHead
from dflash.models.pair import Pair
from dflash.ops.fp8 import FP8
from dflash.ops.quant_weight import QuantWeight

SIGNIFICANT = 3.5  # standard errors: one chance in 4,000 for each of the dozen or so trials
WORTHWHILE = 0.02  # a smaller change of acceptance is not reported, however sure it is
TRIAL_ANCHORS = 1024  # the most at which another set of taps, or a shorter context, is tried
WINDOW = 256  # the shorter context


@dataclass
class Trial:
    """A paired comparison of the tokens that the same steps emit under two conditions."""

    steps: int = 0
    before: int = 0
    after: int = 0
    unequal: int = 0
    # Blocks that overlap hinge on the same token, and an answer that loops repeats it: all those are one draw.
    _draws: Counter[tuple[str, int]] = field(default_factory=Counter)

    def add(self, case: Case, before: Counts, after: Counts) -> None:
        for anchor in before.keys() & after.keys():
            old, new = before[anchor], after[anchor]
            self.steps += 1
            self.before += old
            self.after += new
            self.unequal += new != old
            self._draws[case.id, case.answer[anchor + min(old, new) - len(case.prompt)]] += new - old

    @property
    def change(self) -> float:
        return self.after / self.before - 1 if self.steps else 0.0

    @property
    def z(self) -> float:
        """The z-score of the gain, if each draw were as likely to go one way as the other."""
        return (self.after - self.before) / (math.hypot(*self._draws.values()) or 1)

    @property
    def gains(self) -> bool:
        return self.change >= WORTHWHILE and self.z >= SIGNIFICANT

    @property
    def is_open(self) -> bool:
        """Whether the gain would be worth reporting, but chance can still explain it."""
        return self.change >= WORTHWHILE and not self.gains

    def __str__(self) -> str:
        return f"{self.change:+.1%} over {self.steps} blocks"


@dataclass
class Contradictions:
    """Steps or tokens that the replay rules out by more than rounding."""

    exact: bool  # in float32 one is proof; in 16 bits, rounding has rare outliers
    routed: bool = False  # rounding can send a row to another expert, so outliers are wide and less rare
    total: int = 0
    found: dict[str, int] = field(default_factory=dict)  # by request
    _dense: bool = False  # one request alone has enough of them to be conclusive

    def add(self, name: str, flags: Sequence[bool]) -> None:
        self.total += len(flags)
        if any(flags):
            self.found[name] = sum(flags)
            threshold = max(8, 0.25 * len(flags)) if self.routed else max(3, 0.1 * len(flags))
            self._dense |= sum(flags) >= threshold

    @property
    def count(self) -> int:
        return sum(self.found.values())

    @property
    def conclusive(self) -> bool:
        least = max(8, 0.05 * self.total) if self.routed else max(3, 0.01 * self.total)
        return self._dense or self.count >= (1 if self.exact else least)

    @property
    def requests(self) -> list[str]:
        return sorted(self.found, key=lambda name: -self.found[name])


class Evidence:
    """All that the replays of some requests show. One replay is in memory at a time."""

    def __init__(self, pair: Pair, block_size: int, tokens: int = 0, precision: Precision = AS_THE_PAIR) -> None:
        """`tokens` is the total length of the answers to come. Without it, no other taps or contexts are tried."""
        assert pair.drafter
        self.pair, self.block_size, self.taps = pair, block_size, pair.drafter.spec.taps
        self.rescored = Trial()  # from live to replayed
        self._precision = precision
        exact, routed = (precision.dtype or pair.dtype) == torch.float32, bool(pair.target.spec.experts)
        self.steps, self.tokens = (Contradictions(exact, routed) for _ in range(2))
        self.widest: tuple[float, str, int] = (0.0, "", 0)  # the largest logit margin, its request and its position
        self.nonfinite: set[str] = set()  # of "target" and "drafter"
        has_choice = tokens and not isinstance(pair.drafter, MtpHead)  # no config says which layer that reads
        others = _neighbours(self.taps, len(pair.target.layers)) if has_choice else []
        self.neighbours = {taps: Trial() for taps in others}  # from the configured taps to these
        self.as_if = {taps: Trial() for taps in others}  # from live to these
        self.windowed = Trial()
        self._stride = math.ceil(tokens / TRIAL_ANCHORS)

    @property
    def diverges(self) -> bool:
        """Whether the live run departs from the replay.

        Rounding gains as often as it loses, so a steady loss is a fault even if each margin is small.
        """
        return self.steps.conclusive or self.rescored.gains

    @property
    def has_open_taps(self) -> bool:
        """Whether other taps lead, and none of them significantly."""
        trials = self.neighbours.values()
        return any(trial.is_open for trial in trials) and not any(trial.gains for trial in trials)

    @torch.no_grad()
    def add(self, case: Case, greedy: bool) -> Replay | None:
        """Returns the request's replay, or None if that met NaN or infinity."""
        replay = Replay(self.pair, self.block_size, case, set(self.taps).union(*self.neighbours), self._precision)
        if not replay.hidden.isfinite().all() or not self.pair.target.logits(replay.hidden[-1:]).isfinite().all():
            self.nonfinite.add("target")
            return None
        if greedy:
            margins, beyond = replay.text_margins()
            self.tokens.add(case.id, beyond)
            self.widest = max([self.widest, *((margin, case.id, at) for at, margin in enumerate(margins))])
        # Every position of the text can be an anchor, which gives a short run several times the evidence.
        sample = case.anchors[:: self._stride] if self._stride else ()
        drafted = replay.draft(self.taps, sorted({*replay.live, *sample}))
        if not drafted.finite:
            self.nonfinite.add("drafter")
            return None
        self.steps.add(case.id, drafted.contradicted)
        self.rescored.add(case, replay.live, drafted.counts)
        for taps, trial in self.neighbours.items():
            # Taps that are clearly worse can only matter as what a faulty engine uses.
            if trial.z > -SIGNIFICANT or self.steps.found:
                other = replay.draft(taps, sample).counts
                trial.add(case, drafted.counts, other)
                self.as_if[taps].add(case, replay.live, other)
        late = [anchor for anchor in sample if anchor >= 2 * WINDOW]
        self.windowed.add(case, drafted.counts, replay.draft(self.taps, late, WINDOW).counts)
        return replay

    @torch.no_grad()
    def add_for_taps(self, case: Case) -> None:
        """Tries the taps that still lead on one more text, at every anchor."""
        leading = [taps for taps, trial in self.neighbours.items() if trial.change > 0]
        replay = Replay(self.pair, self.block_size, case, set(self.taps).union(*leading), self._precision)
        own = replay.draft(self.taps, case.anchors).counts
        for taps in leading:
            self.neighbours[taps].add(case, own, replay.draft(taps, case.anchors).counts)


def precision_of(engine: Engine) -> Precision:
    """A replay rounds K/V and activations to FP8 where the engine does, but any small difference can tip one over."""
    weights = (module for module in engine.pair.target.modules() if isinstance(module, QuantWeight))
    fp8_kv = engine.options.kv_cache.dtype == "fp8"
    return Precision(FP8 if fp8_kv or any(own.layout.fp8_inputs for own in weights) else None, fp8_kv)


def _neighbours(taps: Taps, layers: int) -> list[Taps]:
    """Lists the taps with all moved by one layer, and with each moved alone. A tap at the edge stays there."""
    moves = [range(len(taps)), *((index,) for index in range(len(taps)))]
    moved = (
        tuple(min(max(tap + by, min(tap, 0)), layers - 1) if index in which else tap for index, tap in enumerate(taps))
        for which in moves
        for by in (-1, 1)
    )
    return [other for other in dict.fromkeys(moved) if other != taps]
