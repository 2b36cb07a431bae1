"""Checks whether a sound drafter suits these prompts. Each experiment changes one thing and measures again."""

import math
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from statistics import median
from typing import Any

from dflash.engine.engine import Engine
from dflash.errors import PromptError
from dflash.eval.doctor.evidence import WINDOW, Evidence
from dflash.eval.doctor.findings import Finding, lead
from dflash.eval.intervals import change_interval, pooled, pooled_interval
from dflash.eval.measure import evaluate
from dflash.eval.prompt_tokens import template_keywords
from dflash.eval.run import RequestResult, Run
from dflash.eval.text import listed
from dflash.eval.tokenized import TokenizedWorkload
from dflash.eval.workload import Workload
from dflash.prompts import PromptRecord, load_prompts
from dflash.request import SamplingParams

PROMPTS, TOKENS = 12, 96  # of one experiment
NOTABLE = 0.1  # the least relative gap that is reported

Requests = Sequence[RequestResult]
_TRAIN = "train a drafter on such prompts (dflash train), and check with `dflash eval --speedup` that drafting pays"


class Experiments:
    def __init__(
        self, engine: Engine, run: Run, records: Sequence[PromptRecord], workload: Workload, progress: bool
    ) -> None:
        self.engine, self.run, self.workload, self.progress = engine, run, workload, progress
        self.records = records
        most, least = min(workload.params.max_tokens, TOKENS), min(workload.params.min_tokens, TOKENS)
        self.params = replace(workload.params, max_tokens=most, min_tokens=least)
        self.figures: dict[str, float] = {}
        """The acceptance length under each condition that has been tried."""

    def findings(self, evidence: Evidence, reference: Sequence[PromptRecord] | None) -> Iterator[Finding]:
        yield from self._settings()
        yield from self._reference(reference)
        yield from _weak_groups(self.run.requests)
        if evidence.windowed.steps:
            found = (
                f"past {2 * WINDOW} tokens, showing the drafter only the last {WINDOW} or so gives {evidence.windowed}"
            )
            advice = f"The context is longer than the drafter can use. Shorten the prompts, or {_TRAIN}."
            yield _finding("length", found, evidence.windowed.gains, advice, evidence.windowed.is_open)

    def _settings(self) -> Iterator[Finding]:
        sample = [replace(record, follow_ups=()) for record in spread(self.records, PROMPTS)]
        if self.workload.raw:
            advice = "The drafter expects the chat template. Leave out --raw, and call chat in place of generate."
            yield from self._changed("template", "with the chat template", advice, sample, raw=False)
        elif (other := self._other_thinking(sample[0])) is not None:
            mode, flag = ("on", "--thinking") if other else ("off", "--no-thinking")
            advice = f"The drafter does better with thinking {mode}. Pass {flag}, or use one trained for your mode."
            yield from self._changed("thinking", f"with thinking {mode}", advice, sample, thinking=other)
        if bare := [replace(r, messages=r.messages[1:]) for r in sample if r.messages[0]["role"] == "system"]:
            advice = f"The system message leads to answers that the drafter does not know. Change it, or {_TRAIN}."
            yield from self._changed("template", "without the system message", advice, bare)
        if self.params.temperature:
            advice = "Sampled text is harder to guess. Lower the temperature; published figures are greedy."
            yield from self._changed("sampling", "when greedy", advice, sample, replace(self.params, temperature=0))

    def _other_thinking(self, record: PromptRecord) -> bool | None:
        """Returns the thinking mode that changes the prompt, if the template has one."""
        mode = self.workload.thinking

        def render(thinking: bool | None) -> str:
            return self.engine.pair.tokenizer.render_chat(record.messages, **template_keywords(record.tools, thinking))

        others = (other for other in (False, True) if other is not mode)
        return next((other for other in others if render(other) != render(mode)), None)

    def _changed(
        self,
        name: str,
        condition: str,
        advice: str,
        records: Sequence[PromptRecord],
        params: SamplingParams | None = None,
        **template: Any,
    ) -> Iterator[Finding]:
        new = self._measure(condition, records, params, **template)
        by_id = {request.id: request for request in self.run.requests}
        base = [self._opening(by_id[request.id]) for request in new]
        if (before := pooled(base)) and (after := pooled(new)):
            interval = change_interval(base, new)
            found = f"{before:.2f} as given, {after:.2f} {condition}, on {len(new)} prompts"
            if interval:
                found += " (95% interval {:+.0%} to {:+.0%})".format(*interval)
            notable = before < (1 - NOTABLE) * after
            yield _finding(name, found, notable and bool(interval and interval[0] > 0), advice, notable)

    def _reference(self, reference: Sequence[PromptRecord] | None) -> Iterator[Finding]:
        chosen = reference_prompts(reference)[:PROMPTS]
        ids = {str((record.messages, record.tools)): record.id for record in self.records}
        if all(str((record.messages, record.tools)) in ids for record in chosen):  # the live run has answered them
            wanted = {ids[str((record.messages, record.tools))] for record in chosen}
            theirs: Requests = [self._opening(request) for request in self.run.requests if request.id in wanted]
        else:
            theirs = self._measure("on the reference prompts", chosen)
        ours = [self._opening(request) for request in self.run.requests]
        if (mine := pooled(ours)) and (usual := pooled(theirs)):
            our_length, their_length = (median(request.prompt_tokens for request in side) for side in (ours, theirs))
            traits = []
            if 2 * sum(map(_is_not_english, ours)) > len(ours):
                traits.append("not English")
            if our_length > 4 * their_length:
                traits.append(f"long (a median of {our_length:.0f} tokens)")
            why = f"are {' and '.join(traits)}" if traits else "have subjects that the drafter knows less well"
            found = f"{mine:.2f} on these, {usual:.2f} on {len(theirs)} reference prompts"
            found += f", each up to {self.params.max_tokens} tokens"
            if not (pooled_interval(ours) and pooled_interval(theirs)):
                found += "; too few to judge"
            advice = f"These prompts {why}: {_TRAIN}."
            yield _finding("prompts", found, _is_lower(ours, theirs), advice, mine < (1 - NOTABLE) * usual)

    def _measure(
        self, condition: str, records: Sequence[PromptRecord], params: SamplingParams | None = None, **template: Any
    ) -> Requests:
        """Evaluates the records that can run: a prompt may be too long, and a target may have no chat template."""
        params = params or self.params
        template = {"thinking": self.workload.thinking, "raw": self.workload.raw} | template
        fitting = []
        for record in records:
            try:
                TokenizedWorkload([record], params, self.engine.pair.tokenizer, self.engine.max_seq_len, **template)
            except PromptError:
                continue
            fitting.append(record)
        requests = (
            evaluate(self.engine, fitting, params, progress=self.progress, **template).requests if fitting else []
        )
        if acceptance := pooled(requests):
            self.figures[condition] = acceptance
        return requests

    def _opening(self, request: RequestResult) -> RequestResult:
        """Cuts a request's steps to an experiment's token limit, since acceptance tends to rise along an answer."""
        room = self.params.max_tokens - 1
        kept = request.emitted[: bisect_left(list(accumulate(request.emitted)), room) + 1]
        if sum(kept) > room:
            kept[-1] -= sum(kept) - room
        return replace(request, emitted=kept)


def reference_prompts(given: Sequence[PromptRecord] | None) -> list[PromptRecord]:
    """Returns the first turns of `given`, or else short English prompts, as drafters are most often trained on."""
    if given is None:
        given = [record for record in load_prompts() if record.category in ("maths", "code", "chat")]
    return [replace(record, follow_ups=()) for record in given]


def spread(entries: Sequence[Any], count: int) -> list[Any]:
    """Picks at most `count` entries from all over the list, since prompt files are often sorted by subject."""
    count = min(count, len(entries))
    return [entries[index * len(entries) // count] for index in range(count)]


def _weak_groups(requests: Requests) -> Iterator[Finding]:
    not_english, english = ([r for r in requests if _is_not_english(r) == wanted] for wanted in (True, False))
    if (other := pooled(not_english)) and (usual := pooled(english)):
        found = f"{other:.2f} on {len(not_english)} prompts with letters from outside English, {usual:.2f} on the rest"
        advice = f"The drafter is weak outside English: {_TRAIN}."
        yield _finding("language", found, _is_lower(not_english, english), advice, other < (1 - NOTABLE) * usual)
    groups = defaultdict(list)
    for request in requests:
        if request.category and request.emitted:
            groups[request.category].append(request)
    largest = sorted(groups, key=lambda name: -len(groups[name]))[:20]
    weak = [name for name in largest if _is_lower(groups[name], [r for r in requests if r.category != name])]
    if weak:
        found = listed([f"{pooled(groups[name]):.2f} on {name}" for name in weak]) + f"; {pooled(requests):.2f} on all"
        yield _finding("category", found, True, f"The drafter is weak on {listed(weak)}: {_TRAIN}.")


def _is_not_english(request: RequestResult) -> bool:
    letters = "".join(re.findall(r"[^\W\d_]", request.prompt[-2000:] + request.text[:2000]))
    return sum(not letter.isascii() for letter in letters) > max(1, 0.005 * len(letters))


def _is_lower(ours: Requests, theirs: Requests) -> bool:
    """Tells whether the gap between two unpaired sets is notable, and wider than their 95% intervals combined."""
    (mine, own), (usual, other) = ((pooled(side), pooled_interval(side)) for side in (ours, theirs))
    if not (mine and usual and own and other):
        return False
    return usual - mine > max(NOTABLE * usual, math.hypot(own[1] - mine, other[1] - usual))


def _finding(name: str, evidence: str, unsuited: bool, advice: str, notable: bool = False) -> Finding:
    """A gap that is `notable`, but does not show that the drafter is `unsuited`, is a lead."""
    if unsuited:
        return Finding(name, evidence, "workload", advice)
    return lead(name, evidence) if notable else Finding(name, evidence)
