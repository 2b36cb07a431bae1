"""A run's figures, all computed from its requests."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from dflash.chat.reply import ANSWER
from dflash.eval.intervals import Interval, pooled, pooled_interval
from dflash.eval.run import PART_NAMES, RequestResult, Run

WORST = 5
_SHORTEST_BAND = 128  # context lengths are grouped as 0-127, 128-255, 256-511 and so on


@dataclass(frozen=True)
class Split:
    """A part of a run: a category, a band of context lengths, a part of the replies, or one request."""

    name: str
    requests: int
    steps: int
    acceptance_length: float | None


@dataclass(frozen=True)
class Summary:
    """The figures of a run. One is None where there is nothing to compute it from."""

    acceptance_length: float | None
    """Tokens per verify step, pooled over all steps."""
    interval: Interval | None
    """The 95% confidence interval of `acceptance_length`."""
    mean_of_requests: float | None
    """The mean of the requests' own acceptance lengths, which is the DFlash paper's figure."""
    accepted_drafts: float | None
    """Accepted drafts per step, which is TensorRT-LLM's figure: one less than `acceptance_length`."""
    reach: list[float]
    """The share of steps in which the first draft was accepted, the second, and so on."""
    requests: int
    steps: int
    tokens: int
    errors: int
    nonfinite_drafts: int
    tokens_per_second: float | None
    plain_tokens_per_second: float | None
    speedup: float | None
    by_category: list[Split]
    by_context: list[Split]
    """Acceptance by context length. A step counts under the length of the prompt and the answer so far."""
    worst: list[Split]
    checked_drafts: float | None = None
    """The drafts that the target verified per step, accepted or not."""
    plain_steps: int = 0
    """The steps in which speculation was off. They count in every figure above."""
    by_part: list[Split] = field(default_factory=list)
    """Acceptance in the reasoning, the answer and the tool calls, if any reply has more than an answer."""


def summarize(run: Run) -> Summary:
    requests, plain = run.requests, run.speedup
    acceptance, tokens = pooled(requests), sum(request.token_count for request in requests)
    each = [Split(r.id, 1, len(r.emitted), r.acceptance_length) for r in requests if r.acceptance_length]
    separate = all(request.wave is None for request in requests)
    steps, checked = sum(len(r.emitted) for r in requests), sum(r.checked_drafts for r in requests)
    speed = tokens / run.seconds if run.seconds else None
    plain_speed = plain.plain_tokens / plain.plain_seconds if plain else None
    return Summary(
        acceptance_length=acceptance,
        interval=pooled_interval(requests),
        mean_of_requests=fmean(split.acceptance_length or 0 for split in each) if each and separate else None,
        accepted_drafts=acceptance and acceptance - 1,
        reach=_reach(requests, run.settings.get("block_size") or 1),
        requests=len(requests),
        steps=steps,
        tokens=tokens,
        errors=sum(request.finish_reason == "error" for request in requests),
        nonfinite_drafts=sum(request.nonfinite_drafts for request in requests),
        tokens_per_second=speed,
        plain_tokens_per_second=plain_speed,
        speedup=speed / plain_speed if speed and plain_speed else None,
        by_category=_by_category(requests) if separate else [],
        by_context=_by_context(requests),
        worst=sorted(each, key=lambda split: (split.acceptance_length, split.name))[:WORST] if separate else [],
        checked_drafts=checked / steps if checked and steps else None,
        plain_steps=sum(request.plain_steps for request in requests),
        by_part=_by_part(requests),
    )


def _reach(requests: Sequence[RequestResult], block_size: int) -> list[float]:
    """Returns, for each draft position, the share of steps that accepted it."""
    if any(request.resolution == "totals" and request.emitted for request in requests):
        return []
    counts = Counter(count for request in requests for count in request.emitted)
    shares, left = [], counts.total()
    for position in range(1, max(block_size, *counts) if counts else 1):
        left -= counts[position]
        shares.append(left / counts.total())
    return shares


def _by_category(requests: Sequence[RequestResult]) -> list[Split]:
    groups = defaultdict(list)
    if any(request.category for request in requests):
        for request in requests:
            groups[request.category or "(none)"].append(request)
    return [
        Split(name, len(group), sum(len(request.emitted) for request in group), pooled(group))
        for name, group in sorted(groups.items())
    ]


def _by_part(requests: Sequence[RequestResult]) -> list[Split]:
    if not any(request.parts for request in requests):
        return []
    counts: dict[str, list[int]] = defaultdict(list)
    owners: dict[str, set[str]] = defaultdict(set)
    for request in requests:
        for part, count in zip(request.parts or ANSWER * len(request.emitted), request.emitted, strict=True):
            counts[part].append(count)
            owners[part].add(request.id)
    named = ((name, part) for part, name in PART_NAMES.items() if part in counts)
    return [Split(name, len(owners[part]), len(counts[part]), fmean(counts[part])) for name, part in named]


def _by_context(requests: Sequence[RequestResult]) -> list[Split]:
    if any(request.resolution != "steps" and request.emitted for request in requests):
        return []
    counts: dict[int, list[int]] = defaultdict(list)
    owners: dict[int, set[str]] = defaultdict(set)
    for request in requests:
        context = request.prompt_tokens
        for count in request.emitted:
            end = max(_SHORTEST_BAND, 1 << context.bit_length())
            counts[end].append(count)
            owners[end].add(request.id)
            context += count
    return [Split(_band_name(end), len(owners[end]), len(counts[end]), fmean(counts[end])) for end in sorted(counts)]


def _band_name(end: int) -> str:
    start = end // 2 if end > _SHORTEST_BAND else 0
    return f"{start}-{end - 1}"
