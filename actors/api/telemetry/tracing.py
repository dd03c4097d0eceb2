"""Sends each request's trace to an OpenTelemetry collector. It needs the `tracing` extra.

A trace is written when its request ends, from the timelines that the API keeps anyway. A thread
sends it from a bounded queue, so a slow or absent collector delays no request.
"""

import asyncio
import logging
import math
import time
from collections.abc import Mapping, Sequence
from urllib.parse import urlsplit

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from actors.api.lifecycle.timeline import AttemptRecord, Timeline
from actors.api.telemetry.request_stats import Entry
from supervisor import __version__
from supervisor.telemetry.background import in_background

log = logging.getLogger(__name__)

Attributes = Mapping[str, object]

# These bound what one request's trace costs the event loop.
MOST_CHOICES = 8
MOST_STAGES = 128
# Encoding a batch holds the GIL, so batches are small.
_BATCH_SPANS = 64
_SEND_EVERY_MS = 500
_LAST_SEND_S = 0.5
_WARN_EVERY_S = 60.0
# The log line's fields that OpenTelemetry's conventions have a name for. The rest are vigil.NAME.
_NAMES = {
    "path": "http.route",
    "code": "error.type",
    "response_id": "gen_ai.response.id",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "generated_tokens": "gen_ai.usage.output_tokens",
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
    "error": "vigil.verdict",
}


class Tracing:
    def __init__(self, endpoint: str, model: str) -> None:
        """Blocks while it loads certificates, and makes no connection."""
        if not urlsplit(endpoint).path.strip("/"):
            endpoint = f"{endpoint.rstrip('/')}/v1/traces"
        _limit_library_logs(endpoint)
        ours = Resource.create({"service.name": "vigil", "service.version": __version__})
        # The exit must not wait for the collector, as the provider's own hook would.
        self._provider = TracerProvider(
            resource=ours.merge(OTELResourceDetector().detect()), shutdown_on_exit=False
        )
        self._provider.add_span_processor(
            BatchSpanProcessor(
                OTLPSpanExporter(endpoint),
                schedule_delay_millis=_SEND_EVERY_MS,
                max_export_batch_size=_BATCH_SPANS,
            )
        )
        self._tracer = self._provider.get_tracer("vigil", __version__)
        self._model = model

    def record(self, entry: Entry, fields: Attributes, now: float) -> str:
        """Returns the trace's id. `fields` are the log line's, which hold no text of a client's."""
        epoch_ns = time.time_ns() - round(time.monotonic() * 1e9)
        caller = TraceContextTextMapPropagator().extract(entry.trace_headers, Context())
        root = self._tracer.start_span(
            f"POST {entry.path}",
            caller,
            trace.SpanKind.SERVER,
            start_time=epoch_ns + round(entry.arrived_at * 1e9),
        )
        if root.is_recording():
            _describe(root, {"request_id": entry.id, **fields})
            root.set_attribute("gen_ai.request.model", self._model)
            status = fields.get("status")
            if isinstance(status, int) and status >= 500:
                root.set_status(trace.StatusCode.ERROR, str(fields.get("error") or fields["code"]))
            timelines = [state.timeline for state in entry.requests[:MOST_CHOICES]]
            _Children(self._tracer, epoch_ns, now).write(root, entry.arrived_at, timelines)
        root.end(epoch_ns + round(now * 1e9))
        return trace.format_trace_id(root.get_span_context().trace_id)

    async def close(self) -> None:
        """Sends what is queued, if the collector takes it at once."""
        sending = in_background("last traces", self._provider.shutdown)
        await asyncio.wait([sending], timeout=_LAST_SEND_S)
        sending.cancel()


class _Children:
    """Writes the spans below one request's."""

    def __init__(self, tracer: trace.Tracer, epoch_ns: int, now: float) -> None:
        self._tracer, self._epoch_ns, self._now = tracer, epoch_ns, now
        self._stages_left = MOST_STAGES

    def write(self, root: trace.Span, arrived_at: float, timelines: Sequence[Timeline]) -> None:
        starts = (each.attempts[0].began_at for each in timelines if each.attempts)
        self._span("intake", root, arrived_at, min(starts, default=self._now), {})
        for choice, timeline in enumerate(timelines):
            for attempt in timeline.attempts:
                self._attempt(root, choice, attempt)

    def _attempt(self, root: trace.Span, choice: int, attempt: AttemptRecord) -> None:
        ended_at = self._now if attempt.ended_at is None else attempt.ended_at
        fields = {"choice": choice, "attempt": attempt.number, "outcome": attempt.outcome}
        failure = {"code": attempt.code, "actor": attempt.actor, "error": attempt.verdict}
        parent = self._span("attempt", root, attempt.began_at, ended_at, fields | failure)
        ends = [*(stage.began_at for stage in attempt.stages[1:]), ended_at]
        for stage, end in list(zip(attempt.stages, ends, strict=True))[: self._stages_left]:
            self._span(stage.phase, parent, stage.began_at, end, {"actor": stage.actor})
            self._stages_left -= 1

    def _span(
        self, name: str, parent: trace.Span, start: float, end: float, fields: Attributes
    ) -> trace.Span:
        context = trace.set_span_in_context(parent, Context())
        span = self._tracer.start_span(name, context, start_time=self._ns(start))
        _describe(span, fields)
        if verdict := fields.get("error"):
            span.set_status(trace.StatusCode.ERROR, str(verdict))
        span.end(self._ns(end))
        return span

    def _ns(self, monotonic_s: float) -> int:
        return self._epoch_ns + round(monotonic_s * 1e9)


def _describe(span: trace.Span, fields: Attributes) -> None:
    for name, value in fields.items():
        if isinstance(value, str | int | float) and value != "":
            span.set_attribute(_NAMES.get(name, f"vigil.{name}"), value)


class _RareWarnings(logging.Handler):
    """The library warns at each retry and at each span that its full queue drops."""

    def __init__(self, endpoint: str) -> None:
        super().__init__(logging.WARNING)
        self._endpoint, self._warned_at = endpoint, -math.inf

    def emit(self, record: logging.LogRecord) -> None:
        if (now := time.monotonic()) - self._warned_at >= _WARN_EVERY_S:
            self._warned_at = now
            where = f"{self._endpoint} (tracing.otlp_endpoint, which takes OTLP over HTTP)"
            log.warning("traces for %s may be lost: %s", where, record.getMessage())


def _limit_library_logs(endpoint: str) -> None:
    library = logging.getLogger("opentelemetry")
    library.handlers, library.propagate = [_RareWarnings(endpoint)], False
    # This one quotes a client's malformed tracestate header.
    logging.getLogger("opentelemetry.trace").setLevel(logging.CRITICAL)
