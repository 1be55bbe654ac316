"""What Prometheus is told. No label comes from a client, so their number is bounded."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector

from vitexport.bundle.records import MAX_BATCH

_SECONDS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10)
_BATCHES = [1 << power for power in range(MAX_BATCH.bit_length())]
_CAMERA = ("camera", "source")


class Metrics:
    def __init__(self, about: dict[str, str]) -> None:
        own = self.registry = CollectorRegistry()
        ProcessCollector(registry=own)
        Info("vitexport_model", "What runs.", registry=own).info(about)
        self.requests = Counter(
            "vitexport_requests", "Requests that ended.", ("route", "status"), registry=own
        )
        self.seconds = Histogram(
            "vitexport_request_seconds", "Time to a good reply.", ("route",), buckets=_SECONDS, registry=own
        )
        self.queue = Gauge(
            "vitexport_queue_requests", "Requests for the model, not yet answered.", registry=own
        )
        self.claimed = Gauge("vitexport_claimed_bytes", "Of the requests' memory budget.", registry=own)
        self.batches = Histogram(
            "vitexport_batch_size", "Requests' samples run at once.", buckets=_BATCHES, registry=own
        )
        self.camera_up = Gauge("vitexport_camera_up", "Whether it gives results.", _CAMERA, registry=own)
        self.dropped = Counter("vitexport_camera_dropped", "Frames or clips skipped.", _CAMERA, registry=own)
        self.latency = Histogram(
            "vitexport_camera_latency_seconds",
            "From a frame to its result.",
            _CAMERA,
            buckets=_SECONDS,
            registry=own,
        )
