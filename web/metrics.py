"""The gateway's own Prometheus metrics. Labels come from routes and settings, never from requests."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest


class Metrics:
    def __init__(self, open_streams: Callable[[], int]) -> None:
        registry = self._registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        Gauge("runlane_gateway_streams", "Open event streams.", registry=registry).set_function(open_streams)
        self.requests = Counter(
            "runlane_gateway_requests", "Requests answered.", ["route", "method", "status"], registry=registry
        )
        self.latency = Histogram(
            "runlane_gateway_request_seconds", "Time until the response began.", ["route"], registry=registry
        )
        self.webhook_attempts = Counter(
            "runlane_webhook_attempts", "Attempts to deliver a webhook.", ["webhook", "outcome"], registry=registry
        )

    def render(self) -> bytes:
        return generate_latest(self._registry)
