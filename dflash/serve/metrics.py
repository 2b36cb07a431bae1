"""The Prometheus metrics that `/metrics` shows."""

from collections.abc import Callable, Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.metrics import disable_created_metrics

from dflash.engine.core import Stats
from dflash.request import Completion, FinishReason

_ACCEPTANCE_BUCKETS = (1, 1.25, 1.5, 2, 2.5, 3, 3.5, 4, 5, 6, 7, 8, 10, 12, 16)
_TTFT_BUCKETS = (0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160)


def accepted_drafts(completion: Completion) -> list[int]:
    """Counts the accepted drafts of each step that verified any. Its last token is the target's, also at a stop."""
    return [count - 1 for count, drafts in zip(completion.emitted, completion.drafted, strict=True) if drafts]


class Metrics:
    def __init__(self, block_size: int, stats: Callable[[], Stats]) -> None:
        self._stats = stats
        disable_created_metrics()  # a second series for every counter
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self._steps = self._counter("spec_decode_num_drafts", "Steps of a request in which drafts were checked.")
        self._drafted = self._counter("spec_decode_num_draft_tokens", "Draft tokens that were checked.")
        self._accepted = self._counter("spec_decode_num_accepted_tokens", "Draft tokens that were accepted.")
        by_position = self._counter("spec_decode_num_accepted_tokens_per_pos", "Accepted drafts by depth.", "position")
        self._positions = [by_position.labels(str(position)) for position in range(block_size - 1)]
        self._nonfinite = self._counter("spec_decode_num_nonfinite_drafts", "Steps with NaN or infinity in the drafts.")
        self._prompt = self._counter("prompt_tokens", "Prompt tokens of the choices that got a token.")
        self._generated = self._counter("generation_tokens", "Tokens generated.")
        ended = self._counter("requests_finished", "Choices that left the engine.", "finish_reason")
        self._ended = {reason: ended.labels(reason) for reason in get_args(FinishReason)}
        self.refused = self._counter("request_errors", "HTTP requests that got an error.", "status")
        self._length = self._histogram(
            "request_acceptance_length", "A choice's tokens per verify step.", _ACCEPTANCE_BUCKETS
        )
        self.first_token = self._histogram(
            "time_to_first_token_seconds", "TTFT, from the body's arrival.", _TTFT_BUCKETS
        )

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(f"dflash:{name}", text, labels, registry=self._registry)

    def _histogram(self, name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
        return Histogram(f"dflash:{name}", text, buckets=buckets, registry=self._registry)

    def count(self, completion: Completion) -> None:
        reached = accepted_drafts(completion)
        self._steps.inc(len(reached))
        self._drafted.inc(sum(completion.drafted))
        self._accepted.inc(sum(reached))
        for position, counter in enumerate(self._positions):
            reached = [count for count in reached if count > position]
            counter.inc(len(reached))
        self._nonfinite.inc(completion.nonfinite_drafts)
        self._prompt.inc(len(completion.prompt_token_ids) if completion.token_ids else 0)
        self._generated.inc(len(completion.token_ids))
        self._ended[completion.finish_reason].inc()
        if completion.acceptance_length is not None:
            self._length.observe(completion.acceptance_length)

    def collect(self) -> Iterator[Metric]:
        stats = self._stats()
        yield GaugeMetricFamily("dflash:num_requests_running", "Choices that hold a slot.", stats.running)
        yield GaugeMetricFamily("dflash:num_requests_waiting", "Choices that wait for a slot.", stats.waiting)
        yield GaugeMetricFamily("dflash:free_slots", "Slots that no choice holds.", stats.free_slots)
        yield CounterMetricFamily("dflash:num_preemptions", "Times that a choice lost its slot.", stats.preemptions)
        yield CounterMetricFamily("dflash:prefix_cache_hits", "Prompt tokens found cached.", stats.prefix_hit_tokens)
        size = GaugeMetricFamily("dflash:pool_bytes", "The size of a pool of the KV cache.", labels=["pool"])
        used = GaugeMetricFamily("dflash:pool_used_bytes", "What running choices hold of a pool.", labels=["pool"])
        for pool in stats.pools:
            size.add_metric([pool.name], pool.bytes)
            used.add_metric([pool.name], pool.bytes - pool.free_bytes)
        yield from (size, used)

    def text(self) -> bytes:
        return generate_latest(self._registry)
