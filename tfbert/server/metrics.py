"""What /metrics tells Prometheus. No label comes from a request."""

from typing import Any

import prometheus_client as prometheus

from tfbert.server.model import Arrays

_SECONDS = (0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics:
    def __init__(self) -> None:
        self.registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self.registry)
        own: dict[str, Any] = {"namespace": "tfbert", "registry": self.registry}
        self.requests = prometheus.Counter("requests", "Requests that have ended.", ["route", "status"], **own)
        self.seconds = prometheus.Histogram(
            "request_seconds", "The latency of answered requests.", ["route"], buckets=_SECONDS, **own
        )
        self.queue = prometheus.Gauge("queue_requests", "Requests that await their answers.", **own)
        self.batch_rows = prometheus.Histogram(
            "batch_rows", "The rows of a batch.", buckets=[2**power for power in range(10)], **own
        )
        self.version = prometheus.Gauge("model_version", "The live version.", **own)
        self.broken = prometheus.Gauge("broken_versions", "Newer versions that do not load.", **own)
        self._answers = prometheus.Counter("answers", "Rows that have been answered.", **own)
        self._flagged = {
            name: prometheus.Counter(f"{name}_answers", f"Answers in which `{name}` is true.", **own)
            for name in ("truncated", "abstain")
        }

    def count_answers(self, rows: int, outputs: Arrays) -> None:
        self._answers.inc(rows)
        for name in self._flagged.keys() & outputs.keys():
            self._flagged[name].inc(int(outputs[name].sum()))
