"""Checks that a server accepts what its drafter should, by drafting its answers again with local weights."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from dflash.config import MAX_BLOCK_SIZE
from dflash.engine.engine import Engine
from dflash.eval.doctor.engine_checks import text_finding
from dflash.eval.doctor.evidence import SIGNIFICANT, WORTHWHILE, Evidence
from dflash.eval.doctor.findings import Finding, lead
from dflash.eval.doctor.replay import Case, Precision, Replay
from dflash.eval.run import RequestResult, Run
from dflash.eval.text import listed
from dflash.eval.workload import Turn
from dflash.models.pair import Pair

_FLIP_VARIANCE = 0.1  # what rounding adds to the variance of a count of steps, for each step
_LEAD = 2  # standard errors
_TAP_CASES = 8  # the answers on which other taps are tried as an explanation


@dataclass(frozen=True)
class Steps:
    """The steps that some answers took on the server, beside those that the drafter needs for the same text."""

    tokens: int = 0
    served: int = 0
    expected: int = 0

    def __add__(self, other: "Steps") -> "Steps":
        return Steps(self.tokens + other.tokens, self.served + other.served, self.expected + other.expected)

    def departs(self, errors: float = SIGNIFICANT) -> int:
        """Returns 1 if the server took more steps than rounding explains, -1 if fewer, and else 0."""
        extra = self.served - self.expected
        least = max(WORTHWHILE * self.served, errors * math.sqrt(1 + _FLIP_VARIANCE * self.expected))
        return 0 if abs(extra) < least else 1 if extra > 0 else -1

    def __str__(self) -> str:
        served, expected = (self.tokens / max(steps, 1) for steps in (self.served, self.expected))
        return f"{served:.2f} on the server, {expected:.2f} with the local weights, over {self.served} steps"


def drafts_per_step(run: Run) -> float | None:
    drafted = sum(request.checked_drafts for request in run.requests)
    steps = sum(len(request.emitted) - request.plain_steps for request in run.requests)
    return drafted / steps if drafted and steps > 0 else None


def served_block_size(engine: Engine, run: Run) -> int:
    """Returns the block size that the user gave, or that the server shows, or else the drafter's own."""
    drafts = drafts_per_step(run)
    shown = run.setting("block_size") or (drafts and round(drafts) + 1)
    return min(max(engine.options.block_size or shown or engine.block_size, 2), MAX_BLOCK_SIZE)


def as_case(pair: Pair, turn: Turn, request: RequestResult, in_blocks: bool) -> Case | None:
    """Returns the request as tokens, or None if the local tokenizer does not give what the server counted."""
    answer = request.token_ids
    if request.answer_tokens is not None:
        answer = pair.tokenizer.encode(request.text.encode(errors="replace").decode(), add_special_tokens=False)
        if request.finish_reason == "stop" and len(answer) + 1 == request.token_count:
            answer.append(min(pair.tokenizer.eos_ids, default=0))  # no step's count depends on the last token
    fits = request.prompt_tokens in (0, len(turn.token_ids)) and len(answer) == request.token_count
    if not (fits and answer and max(answer) < pair.target.spec.vocab_size):
        return None
    return Case(turn.id, turn.token_ids, answer, request.emitted if in_blocks and request.has_token_steps else [])


class ServerEvidence(Evidence):
    """The replays of a server's answers. Its precision is not known, so they allow for the rounding of bfloat16."""

    def __init__(self, pair: Pair, block_size: int, tokens: int = 0) -> None:
        super().__init__(pair, block_size, tokens, Precision(torch.bfloat16))
        self.units: dict[str, Steps] = defaultdict(Steps)
        """By request, or by wave where the server counted several together."""
        self._separate: list[tuple[Case, Steps]] = []

    @property
    def total(self) -> Steps:
        return sum(self.units.values(), Steps())

    @property
    def suspects(self) -> list[str]:
        """The requests that lost more than rounding explains, the worst first."""
        contradicted = self.steps.found if self.steps.conclusive else {}
        lost = [
            (own.expected / own.served, case.id)
            for case, own in self._separate
            if own.departs() > 0 or (case.id in contradicted and own.served > own.expected)
        ]
        return [name for _, name in sorted(lost)]

    @property
    def falls_short(self) -> bool:
        return bool(self.suspects) or any(steps.departs() > 0 for steps in (self.total, *self.units.values()))

    @torch.no_grad()
    def add_served(self, case: Case, request: RequestResult, greedy: bool) -> None:
        # Text that was tokenised again may be cut otherwise than the target wrote it.
        replay = self.add(case, greedy and request.answer_tokens is None)
        if replay and request.emitted:
            steps = Steps(sum(request.emitted), len(request.emitted), replay.steps(self.taps))
            self.units[request.wave or request.id] += steps
            if request.wave is None:
                self._separate.append((case, steps))

    @torch.no_grad()
    def wrong_layers(self) -> str:
        """Returns advice if other taps predict the server's steps far better than the drafter's own, else nothing."""
        misses = dict.fromkeys([self.taps, *self.neighbours], 0)
        for case, own in self._separate[:_TAP_CASES]:
            replay = Replay(self.pair, self.block_size, case, set().union(*misses))
            for taps in misses:
                misses[taps] += abs(replay.steps(taps) - own.served)
        best = min(misses, key=misses.__getitem__)
        if 3 * misses[best] >= misses[self.taps]:
            return ""
        return (
            f"The server drafts as if its taps were {list(best)}, while the drafter asks for {list(self.taps)}: "
            "check the config.json that it loaded, and how it numbers the layers."
        )


def server_findings(evidence: ServerEvidence, run: Run, in_blocks: bool) -> Iterator[Finding]:
    if evidence.tokens.total:
        advice = "The server's target is not these weights (is it quantised?), or its answers are corrupted."
        yield text_finding([evidence], advice)
    total, found = evidence.total, str(evidence.total)
    chains = "Serve whole chains of this drafter (--speculation chain in dflash serve), or give the right --block-size."
    if not in_blocks:
        found += f"; it checks {drafts_per_step(run):.1f} drafts a step, and a block has {evidence.block_size - 1}"
        yield lead("rescoring", found, chains)
    elif total.departs() < 0:
        yield lead("rescoring", f"{found}; it accepts more, as with trees or another drafter", chains)
    elif evidence.falls_short:
        if evidence.suspects:
            found += f"; requests {listed(evidence.suspects)}"
        advice = "If the server runs this very drafter, it loses acceptance that the drafter has."
        yield Finding("rescoring", found, "engine", evidence.wrong_layers() or advice)
    else:
        yield lead("rescoring", found) if total.departs(_LEAD) > 0 else Finding("rescoring", found)


def alone_finding(alone: ServerEvidence, names: Sequence[str], concurrency: int) -> Finding:
    found = f"{listed(names)} again, one at a time: {alone.total}"
    if alone.falls_short:
        return Finding("alone", found, "engine")
    if alone.total.departs(_LEAD) > 0:
        return lead("alone", found)
    advice = f"They lose only among {concurrency} at once: batching or padding disturbs real requests."
    return Finding("alone", found, "engine", advice)
