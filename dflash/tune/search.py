"""Which candidates are timed. Each stage varies one kind of setting around the fastest so far."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from dflash.config import LOOKUP, MTP
from dflash.tune.candidate import LOSSY, PLAIN, SWITCH_KEYS, Candidate, Settings
from dflash.tune.ranking import Ranking, fastest

WITHOUT_A_MODEL = (LOOKUP, MTP)
_BLOCK_SIZES = (8, 4)  # beside the proposer's own, where that is larger
_TREE_SIZES = (16, 32, 64)
_SWITCHES = {"lookup": (True, False), "draft_quantization": (None, "fp8", "int8")}
_FINALISTS = 3


class Timer(Protocol):
    ranked: list[Candidate]

    def time(self, settings: Settings) -> None:
        """Adds a candidate to `ranked`, unless it cannot run or is the same as another."""

    def time_again(self, candidate: Candidate) -> None: ...


@dataclass(frozen=True)
class Space:
    """What the user leaves open. An empty list of sizes stands for the usual ones."""

    drafts: Sequence[str] = ("auto",)
    block_sizes: Sequence[int] = ()
    tree_sizes: Sequence[int] = ()
    fixed: Settings = field(default_factory=dict)
    """The engine's keys that were given one value."""
    allow_text_changes: bool = False

    def defaults(self, draft: str) -> Settings:
        """The settings with which a proposer is first timed."""
        settings = {"draft": draft, "speculation": self.fixed.get("speculation", "auto")}
        if self.block_sizes:
            settings["block_size"] = self.block_sizes[0]
        if self.tree_sizes:
            settings["tree_size"] = self.tree_sizes[0]
        kept = [*SWITCH_KEYS, *(() if draft in WITHOUT_A_MODEL else ["draft_revision"])]
        return settings | {key: self.fixed[key] for key in kept if key in self.fixed}


def search(space: Space, timer: Timer) -> None:
    timer.time(PLAIN)
    for draft in dict.fromkeys((*space.drafts, *WITHOUT_A_MODEL)):
        if draft != LOOKUP or space.fixed.get("lookup") is not False:
            timer.time(space.defaults(draft))
    # A drafter model that loses with its defaults may still win with a smaller block.
    speculating = timer.ranked[1:]
    models = [candidate for candidate in speculating if candidate.settings["draft"] not in WITHOUT_A_MODEL]
    for proposer in dict.fromkeys(fastest(group) for group in (models, speculating) if group):
        _vary_shape(space, timer, proposer)
        _vary_switches(space, timer, proposer)
    _round_the_target(space, timer)
    _time_finalists_again(space, timer)


def _vary_shape(space: Space, timer: Timer, proposer: Candidate) -> None:
    fixed_mode = space.fixed.get("speculation")
    smaller = [size for size in _BLOCK_SIZES if size < proposer.block_size]
    blocks = [{"block_size": size} for size in space.block_sizes or smaller]
    for mode in [fixed_mode] if fixed_mode else ["auto", "chain"]:
        settings = proposer.settings | {"speculation": mode}
        if mode == "chain":
            settings.pop("tree_size", None)
        for block in [{}, *blocks]:
            timer.time(settings | block)
    if fixed_mode != "chain":
        for size in space.tree_sizes or _TREE_SIZES:
            timer.time(proposer.settings | {"speculation": fixed_mode or "tree", "tree_size": size})


def _vary_switches(space: Space, timer: Timer, proposer: Candidate) -> None:
    draft = proposer.settings["draft"]
    for key, values in _SWITCHES.items():
        if key not in space.fixed and draft != LOOKUP:
            best = fastest([candidate for candidate in timer.ranked if candidate.settings["draft"] == draft])
            for value in values:
                timer.time(best.settings | {key: value})


def _round_the_target(space: Space, timer: Timer) -> None:
    """Times each lossy setting alone, and then all that could run together."""
    best, together = fastest(timer.ranked), {}
    for key, value in LOSSY.items():
        if key not in space.fixed:
            timer.time(best.settings | {key: value})
            if key in timer.ranked[-1].settings:
                together[key] = value
    timer.time(best.settings | together)


def _time_finalists_again(space: Space, timer: Timer) -> None:
    """The fastest of many timings is partly luck. The order is reversed, so that a steady drift cancels out."""
    ranking = Ranking(timer.ranked, space.allow_text_changes)
    finalists = {*ranking.allowed[:_FINALISTS], *ranking.simpler_rivals, ranking.plain}
    for candidate in [candidate for candidate in reversed(timer.ranked) if candidate in finalists]:
        timer.time_again(candidate)
