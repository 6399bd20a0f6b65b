"""The server's counts and times, for Prometheus."""

from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from minillm.server.catalogue import Loaded
from minillm.server.log import Entry

MEDIA_TYPE = "text/plain; version=0.0.4"
_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels or ["model"], "minillm", registry=registry)

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(name, meaning, labels, "minillm", registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(name, meaning, ["model"], "minillm", registry=registry, buckets=_SECONDS)

        self._requests = counter("requests", "Requests that have ended.", "route", "status")
        self._prompt = counter("prompt_tokens", "Tokens of prompts, and of texts to embed or rank.")
        self._cached = counter("cached_tokens", "Tokens of prompts that were reused.")
        self._generated = counter("generated_tokens", "Tokens of answers.")
        self._generating = counter("generation_seconds", "Time of answers, from their first tokens on.")
        self._duration = histogram("request_seconds", "Time from a request's arrival to its end.")
        self._prompting = histogram("prompt_seconds", "Time that a prompt took to compute.")
        self._running = gauge("requests_running", "Requests that are being computed.")
        self._waiting = gauge("requests_waiting", "Requests that wait for a slot.")
        self._memory = gauge("model_memory_bytes", "What a loaded model counts against --max-memory.", "model")

    def count(self, route: str, entry: Entry) -> None:
        """`route` is one of the server's own, so that clients cannot make series at will."""
        self._requests.labels(route, entry.status).inc()
        if not entry.answer:
            return
        self._duration.labels(entry.model).observe(entry.seconds)
        self._prompt.labels(entry.model).inc(entry.answer.other_tokens)
        for request in entry.answer.requests:
            self._prompt.labels(entry.model).inc(request.prompt_tokens)
            self._cached.labels(entry.model).inc(request.cached_tokens)
            self._generated.labels(entry.model).inc(len(request.tokens))
            self._generating.labels(entry.model).inc(request.generation_seconds)
            if request.tokens:
                self._prompting.labels(entry.model).observe(request.prompt_seconds)

    def page(self, running: int, waiting: int, models: Iterable[Loaded]) -> bytes:
        self._running.set(running)
        self._waiting.set(waiting)
        self._memory.clear()
        for loaded in models:
            self._memory.labels(loaded.offer.name).set(loaded.size)
        return generate_latest(self._registry)
