"""Counts requests by the rise of a server's Prometheus counters, and notices when others have raised them too."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from prometheus_client.parser import text_string_to_metric_families

from dflash.config import MAX_BLOCK_SIZE
from dflash.eval.remote.client import Client, StatusError
from dflash.eval.remote.counts import Counts

SETTLE_SECONDS = 5.0  # how long a server may take to count a request that it has answered
_POLL_SECONDS = 0.05

_GENERATED = "generation_tokens_total"
_STEPS, _VERIFY_CALLS = "spec_decode_num_drafts_total", "spec_verify_calls_total"  # the second is SGLang's
_ACCEPTED, _DRAFTED = "spec_decode_num_accepted_tokens_total", "spec_decode_num_draft_tokens_total"
_BY_POSITION = "spec_decode_num_accepted_tokens_per_pos_total"
_BUSY = "num_requests_running", "num_requests_waiting"
_NAMES = _GENERATED, _STEPS, _VERIFY_CALLS, _ACCEPTED, _DRAFTED, _BY_POSITION, *_BUSY


@dataclass(frozen=True)
class Reading:
    """The counters at one time, without their prefix, and summed over all labels but a draft's position."""

    values: Counter[str]
    by_position: list[int]

    @property
    def block_size(self) -> int | None:
        return len(self.by_position) + 1 if self.by_position else None


class Counters:
    def __init__(self, client: Client, prefix: str) -> None:
        self._client, self._prefix = client, prefix

    def read(self) -> Reading | None:
        """Returns None if the server shows none of these counters."""
        wanted = tuple(self._prefix + name for name in _NAMES)
        values, by_position = Counter[str](), Counter[int]()
        try:
            lines = [line for line in self._client.text("metrics").splitlines() if line.startswith(wanted)]
            for family in text_string_to_metric_families("\n".join(lines)):
                for sample in family.samples:
                    if sample.name == self._prefix + _BY_POSITION:
                        by_position[int(sample.labels["position"])] += round(sample.value)
                    elif sample.name in wanted and math.isfinite(sample.value):
                        values[sample.name.removeprefix(self._prefix)] += round(sample.value)
        except (StatusError, ValueError, LookupError, OverflowError):
            return None
        return Reading(values, [by_position[at] for at in range(len(by_position))]) if values else None

    def since(self, before: Reading, tokens: Sequence[int]) -> Counts | None:
        """Returns the counts of the answers with so many `tokens`, or None if the rise is not theirs alone."""
        deadline = time.monotonic() + SETTLE_SECONDS
        while (after := self.read()) and not _has_counted(before, after, tokens) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        if after is None or not _has_counted(before, after, tokens):
            return None
        rise = {name: after.values[name] - before.values[name] for name in _NAMES if name not in _BUSY}
        steps, later_tokens = rise[_STEPS] or rise[_VERIFY_CALLS], sum(max(count - 1, 0) for count in tokens)
        # A stop can cut one block from each answer.
        most = later_tokens + len(tokens) * (after.block_size or MAX_BLOCK_SIZE)
        if min(rise.values()) < 0 or rise[_GENERATED] > sum(tokens) or steps + rise[_ACCEPTED] > most:
            return None
        if rise[_VERIFY_CALLS]:
            return Counts.of_totals(steps, later_tokens, 0)
        reached = [new - old for new, old in zip(after.by_position, before.by_position, strict=False)]
        histogram = [more - fewer for more, fewer in pairwise([steps, *reached, 0])]
        if sum(reached) == rise[_ACCEPTED] and min(histogram) >= 0:
            return Counts.of_histogram(histogram, rise[_DRAFTED])
        return Counts.of_totals(steps, steps + rise[_ACCEPTED], rise[_DRAFTED])


def _has_counted(before: Reading, after: Reading, tokens: Sequence[int]) -> bool:
    if _GENERATED in after.values:
        return after.values[_GENERATED] - before.values[_GENERATED] >= sum(tokens)
    return not any(after.values[name] for name in _BUSY)
