"""What /metrics reports."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from typica.api.memory import ClientMemory
from typica.engine.client import EngineClient
from typica.engine.messages import Ready

_SECONDS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 60)


class Metrics(Collector):
    def __init__(
        self, engine: EngineClient, limits: Ready, memory: ClientMemory
    ) -> None:
        self._engine = engine
        self._limits = limits
        self._memory = memory
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)

        def counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(
                name, description, labels, namespace="typica", registry=registry
            )

        def histogram(name: str, description: str) -> Histogram:
            return Histogram(
                name,
                description,
                namespace="typica",
                registry=registry,
                buckets=_SECONDS,
            )

        self.responses = counter("http_responses", "HTTP responses.", "route", "status")
        self.prompt_tokens = counter(
            "prompt_tokens", "Tokens in the prompts of finished replies."
        )
        self.cached_tokens = counter(
            "cached_prompt_tokens", "Those of them that the prefix cache held."
        )
        self.generated_tokens = counter("generated_tokens", "Tokens in replies.")
        self.finishes = counter("finishes", "Replies by how they ended.", "reason")
        self.first_token = histogram(
            "time_to_first_token_seconds", "From arrival to a reply's first token."
        )
        self.inter_token = histogram(
            "inter_token_seconds", "Between two tokens of a reply."
        )

    def collect(self) -> Iterator[Metric]:
        load = self._engine.load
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
            len(self._limits.fallbacks),
        )
        parts = GaugeMetricFamily(
            "typica_fallback", "1 for each of those parts.", labels=["part"]
        )
        for part in self._limits.fallbacks:
            parts.add_metric([part], 1)
        yield parts
