"""Defines the metrics that /metrics reports to Prometheus."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from typica.api.memory.accounts import ClientMemory
from typica.engine.client import EngineClient
from typica.engine.messages import Ready

_BUCKET_SECONDS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 60)


class Metrics(Collector):
    """Holds the counters that requests update, and reads the gauges at each scrape."""

    def __init__(
        self, engine: EngineClient, limits: Ready, memory: ClientMemory
    ) -> None:
        self._engine = engine
        self._limits = limits
        self._memory = memory
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

        self.responses = self._counter(
            "http_responses", "HTTP responses.", "route", "status"
        )
        self.prompt_tokens = self._counter(
            "prompt_tokens", "Tokens in the prompts of finished replies."
        )
        self.cached_tokens = self._counter(
            "cached_prompt_tokens", "Those of them that the prefix cache held."
        )
        self.generated_tokens = self._counter("generated_tokens", "Tokens in replies.")
        self.finishes = self._counter(
            "finishes", "Replies by how they ended.", "reason"
        )
        self.first_token = self._histogram(
            "time_to_first_token_seconds", "From arrival to a reply's first token."
        )
        self.inter_token = self._histogram(
            "inter_token_seconds", "Between two tokens of a reply."
        )

    def _counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(
            name, description, labels, namespace="typica", registry=self.registry
        )

    def _histogram(self, name: str, description: str) -> Histogram:
        return Histogram(
            name,
            description,
            namespace="typica",
            registry=self.registry,
            buckets=_BUCKET_SECONDS,
        )

    def collect(self) -> Iterator[Metric]:
        load = self._engine.load
        fallbacks = self._limits.fallbacks
        yield GaugeMetricFamily(
            "typica_requests_running", "Sequences in the batch.", load.running
        )
        yield GaugeMetricFamily(
            "typica_requests_waiting", "Sequences in the queue.", load.waiting
        )
        yield GaugeMetricFamily(
            "typica_kv_blocks_used",
            "Cache blocks that sequences hold.",
            load.blocks_used,
        )
        yield GaugeMetricFamily(
            "typica_kv_blocks", "Cache blocks in all.", self._limits.blocks
        )
        yield GaugeMetricFamily(
            "typica_client_memory_bytes",
            "Memory held or reserved for clients.",
            self._memory.used,
        )
        yield CounterMetricFamily(
            "typica_preemptions", "Sequences sent back to the queue.", load.preemptions
        )
        yield GaugeMetricFamily(
            "typica_fallbacks",
            "Parts that run in a slower form on this machine.",
            len(fallbacks),
        )
        by_part = GaugeMetricFamily(
            "typica_fallback", "1 for each of those parts.", labels=["part"]
        )
        for part in fallbacks:
            by_part.add_metric([part], 1)
        yield by_part
