"""A stand-in for an OpenTelemetry collector, on loopback."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

TRACE_ID, CALLER_ID = "ab" * 16, "cd" * 8
TRACEPARENT = f"00-{TRACE_ID}-{CALLER_ID}-01"


class Collector(ThreadingHTTPServer):
    """It keeps what it gets, and answers only while `answers` is set."""

    def __init__(self):
        service = "opentelemetry.proto.collector.trace.v1.trace_service_pb2"
        self._decode = pytest.importorskip(service).ExportTraceServiceRequest.FromString
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.bodies, self.answers = [], threading.Event()
        self.answers.set()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.answers.set()
        self.shutdown()
        self.server_close()

    def spans(self, trace_id=TRACE_ID):
        """In the order in which they began."""
        found = (
            SimpleNamespace(
                name=span.name,
                id=span.span_id.hex(),
                parent=span.parent_span_id.hex(),
                start=span.start_time_unix_nano,
                end=span.end_time_unix_nano,
                error=span.status.message,
                fields={each.key: each.value.ListFields()[0][1] for each in span.attributes},
            )
            for body in list(self.bodies)
            for resource in self._decode(body).resource_spans
            for scope in resource.scope_spans
            for span in scope.spans
            if span.trace_id.hex() == trace_id
        )
        return sorted(found, key=lambda span: span.start)

    def below(self, parent_id):
        return [span for span in self.spans() if span.parent == parent_id]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if is_traces := self.path == "/v1/traces":
            self.server.bodies.append(body)
        self.server.answers.wait(60)
        self.send_response(200 if is_traces else 404)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass
