"""The account of each request that generates: the totals behind /metrics, and a log line."""

import logging
import re
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, get_args

from actors.api.errors import ApiError
from actors.api.generation.choices import Choices
from actors.api.generation.output import ChoiceOutput
from actors.api.lifecycle.request_state import RequestState
from actors.api.lifecycle.timeline import PHASES
from actors.api.telemetry.histogram import Histogram
from actors.messages import FaultCode, FinishReason
from supervisor.telemetry.logs import about

log = logging.getLogger(__name__)

# These series exist from the start, since a rate misses the increase that creates a series.
_SERVER_CODES = (
    *get_args(FaultCode),
    "overloaded",
    "deadline_exceeded",
    "request_quarantined",
    "internal_error",
)
# vLLM's bounds, so that quantiles can be taken over a fleet that has both servers.
_FIRST_TOKEN_S = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560),
)
_TOKEN_S = (
    *(0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80),
)
_REQUEST_S = (
    *(0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60),
    *(120, 240, 480, 960, 1920, 7680),
)
_PHASE_S = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)

TRACE_HEADERS = ("traceparent", "tracestate")
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}")


@dataclass(slots=True)
class Entry:
    """One HTTP request. Its route fills this in as far as it gets."""

    id: str
    path: str
    arrived_at: float = field(default_factory=time.monotonic)
    requests: list[RequestState] = field(default_factory=list)
    choices: Choices | None = None
    response_id: str | None = None
    # Those of TRACE_HEADERS that the client sent.
    trace_headers: dict[str, str] = field(default_factory=dict)


def _callers_trace_id(entry: Entry, fields: Mapping[str, object], now: float) -> str | None:
    parent = _TRACEPARENT.match(entry.trace_headers.get("traceparent", ""))
    return parent[1] if parent else None


class RequestStats:
    """Nothing that a client wrote goes into the log, apart from its request id."""

    def __init__(self, max_len: int, on_failure: Callable[[str, ApiError], None]) -> None:
        """`on_failure` gets the name and error of each request that fails by the server's fault."""
        self._on_failure = on_failure
        # Gets each request that has ended, with its log line's fields, and returns its trace id.
        self.trace: Callable[[Entry, Mapping[str, object], float], str | None] = _callers_trace_id
        self.requests = 0
        self.failures = Counter(dict.fromkeys(_SERVER_CODES, 0))
        self.finishes = Counter(dict.fromkeys((*get_args(FinishReason), "abort"), 0))
        self.prompt_tokens = self.cached_tokens = self.generated_tokens = 0
        self.first_token_s = Histogram(_FIRST_TOKEN_S)
        self.token_gap_s = Histogram(_TOKEN_S)
        # The remaining histograms cover only the choices that were completed.
        self.mean_token_gap_s = Histogram(_TOKEN_S)
        self.total_s, self.queue_s = Histogram(_REQUEST_S), Histogram(_REQUEST_S)
        self.prefill_s, self.decode_s = Histogram(_REQUEST_S), Histogram(_REQUEST_S)
        self.phase_s = {phase: Histogram(_PHASE_S) for phase in PHASES}
        lengths = [n for e in range(10) for m in (1, 2, 5) if (n := m * 10**e) <= max_len]
        self.prompt_length, self.answer_length = Histogram(lengths), Histogram(lengths)
        self.longest_answer, self.asked_length = Histogram(lengths), Histogram(lengths)
        self.computed_prompt_length = Histogram(lengths)
        self.inference_s, self.choices = Histogram(_REQUEST_S), Histogram((1, 2, 5, 10, 20))

    def counters(self) -> dict[str, int]:
        return {
            "requests": self.requests,
            "failed": self.failures.total(),
            "prompt_tokens": self.prompt_tokens,
            "generated_tokens": self.generated_tokens,
            "first_tokens": self.first_token_s.count,
            "first_token_us": round(self.first_token_s.sum * 1e6),
        }

    def token(self, state: RequestState, answer: ChoiceOutput) -> None:
        """Counts a token as `usage` does, so the totals match what clients were told."""
        now = time.monotonic()
        if answer.tokens:  # none is kept where only the prompt was wanted
            self.generated_tokens += 1
        if (gap_s := state.timeline.token(now)) is not None:
            self.token_gap_s.observe(gap_s)
            return
        self.first_token_s.observe(now - state.timeline.arrived_at)
        if answer.leads:
            length = answer.query.prompt.length
            self.prompt_tokens += length
            self.cached_tokens += min(state.cached_tokens, length)

    def close(self, entry: Entry, error: ApiError | None) -> None:
        """Records a request's end. No error and no complete answer means that its client left."""
        now, answers = time.monotonic(), entry.choices.answers if entry.choices else []
        complete = error is None and bool(answers) and all(each.finish_reason for each in answers)
        for state in entry.requests:
            timeline = state.timeline
            timeline.end((complete and timeline.last_token_at) or now)
        self.requests += 1
        outcome: dict[str, object]
        if complete:
            self._completed(entry, answers, now)
            reasons = dict.fromkeys(str(each.finish_reason) for each in answers)
            what, outcome = "finished", {"finish_reason": "+".join(reasons)}
        elif error is None:
            self.finishes["abort"] += len(answers) or 1
            what, outcome = "abandoned by its client", {}
        else:
            code = error.code or "invalid_request"
            self.failures[code] += 1
            what, outcome = "failed", {"status": error.status, "code": code}
            if code in _SERVER_CODES:
                self._on_failure(entry.id, error)
            if code in _SERVER_CODES and code != "internal_error":  # others may quote the request
                outcome["error"] = error.message
        level = logging.WARNING if "error" in outcome else logging.INFO
        fields: dict[str, Any] = {
            "path": entry.path,
            **outcome,
            **_sizes(entry.choices),
            **_timings(entry, now),
            "response_id": entry.response_id,
        }
        fields["trace_id"] = self.trace(entry, fields, now)
        log.log(level, "request %s", what, extra=about(request=entry.id, **fields))

    def _completed(self, entry: Entry, answers: list[ChoiceOutput], now: float) -> None:
        for state, answer in zip(entry.requests, answers, strict=True):
            spent_s, tokens = state.timeline.spent_s, len(answer.tokens)
            self.finishes[answer.finish_reason] += 1
            length, asked = answer.query.prompt.length, answer.query.length
            self.prompt_length.observe(length)
            self.computed_prompt_length.observe(max(0, length - state.cached_tokens))
            if most := asked.max_tokens or asked.default_tokens:
                self.asked_length.observe(most)
            self.answer_length.observe(tokens)
            self.total_s.observe((state.timeline.last_token_at or now) - entry.arrived_at)
            self.queue_s.observe(spent_s["queue"])
            prefill_s = spent_s["encode"] + spent_s["prefill"] + spent_s["transfer"]
            self.prefill_s.observe(prefill_s)
            self.inference_s.observe(prefill_s + spent_s["decode"])
            self.decode_s.observe(spent_s["decode"])
            if tokens > 1:
                self.mean_token_gap_s.observe(spent_s["decode"] / (tokens - 1))
            for phase, seconds in spent_s.items():
                if seconds:
                    self.phase_s[phase].observe(seconds)
        self.choices.observe(len(answers) // sum(answer.leads for answer in answers))
        self.longest_answer.observe(max(len(answer.tokens) for answer in answers))


def _sizes(choices: Choices | None) -> dict[str, object]:
    if choices is None:
        return {}
    usage, answers = choices.usage(), choices.answers
    return {
        "choices": len(answers) if len(answers) > 1 else None,
        "images": len(answers[0].query.prompt.images) or None,
        "prompt_tokens": usage.prompt_tokens,
        "cached_tokens": usage.cached_tokens,
        "generated_tokens": usage.completion_tokens,
    }


def _timings(entry: Entry, now: float) -> dict[str, object]:
    """The request's timings for the log. The phases are those of its first choice."""
    seconds = {"total_s": now - entry.arrived_at}
    actors = None
    if entry.requests:
        timeline = entry.requests[0].timeline
        if timeline.first_token_at is not None:
            seconds["first_token_s"] = timeline.first_token_at - entry.arrived_at
        seconds |= {f"{phase}_s": spent for phase, spent in timeline.spent_s.items() if spent}
        actors = "+".join(timeline.actors) or None
    return {**{name: round(value, 4) for name, value in seconds.items()}, "via": actors}
