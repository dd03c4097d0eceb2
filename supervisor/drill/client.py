"""Streams one chat completion from any OpenAI server, and judges strictly how it ended."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec
from msgspec import Struct


class LoadError(Exception):
    """The measurement cannot be made."""


@dataclass(frozen=True)
class Rival:
    """A runner-up to the token `chosen`, which is at offset `start` of a text."""

    start: int
    chosen: str
    token: str
    behind: float  # in nats


@dataclass
class Outcome:
    """What became of one request. Times are seconds since it was sent."""

    status: int | None = None
    text: str = ""
    finish_reason: str | None = None
    prompt_tokens: int | None = None  # These two are the server's own, from `usage`.
    output_tokens: int | None = None
    chunk_times_s: list[float] = field(default_factory=list)  # of the chunks that had content
    rivals: list[Rival] = field(default_factory=list)  # if the request asked for top_logprobs
    end_s: float = 0.0
    # The server's error code, or http_STATUS or stream_error if it gave none; or else timeout,
    # connection_error, bad_stream or incomplete_stream. None means success.
    error: str | None = None
    error_message: str = ""

    @property
    def first_token_s(self) -> float | None:
        return self.chunk_times_s[0] if self.chunk_times_s else None


class _Delta(Struct):
    content: str | None = None


class _Token(Struct):
    token: str
    logprob: float
    top_logprobs: "list[_Token]" = []


class _Logprobs(Struct):
    content: list[_Token] | None = None


class _Choice(Struct):
    delta: _Delta | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None


class _Usage(Struct):
    prompt_tokens: int
    completion_tokens: int


class _Error(Struct):
    message: str | None = None
    code: str | int | None = None


class _Event(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: _Error | str | None = None


class _Failed(Exception):
    """Its arguments are the error's code and message."""


_EVENT = msgspec.json.Decoder(_Event)


def api_root(url: str) -> str:
    """Takes a server's URL with or without /v1 or /v1/chat/completions."""
    root = url.rstrip("/").removesuffix("/chat/completions")
    return root if root.endswith("/v1") else f"{root}/v1"


def open_session(api_key: str | None = None) -> aiohttp.ClientSession:
    """A session without aiohttp's own limits, which would silently queue or cut requests."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=None),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
    )


async def stream_chat(
    session: aiohttp.ClientSession,
    url: str,
    body: Mapping[str, Any],
    timeout_s: float = 600,
    outcome: Outcome | None = None,
    request_id: str | None = None,
) -> Outcome:
    """Sends `body` as a stream with usage. A failure is in the outcome, never raised.

    A caller who gives the `outcome` can watch it fill.
    """
    payload = msgspec.json.encode(
        {**body, "stream": True, "stream_options": {"include_usage": True}}
    )
    outcome = outcome or Outcome()
    sent = time.perf_counter()
    try:
        async with (
            asyncio.timeout(timeout_s),
            session.post(
                f"{api_root(url)}/chat/completions",
                data=aiohttp.BytesPayload(payload, content_type="application/json"),
                headers={"x-request-id": request_id} if request_id else None,
            ) as response,
        ):
            outcome.status = response.status
            if response.status != 200:
                raise _refusal(response.status, await response.read())
            await _read_stream(response.content, outcome, sent)
    except _Failed as failure:
        outcome.error, outcome.error_message = failure.args
    except TimeoutError:
        outcome.error, outcome.error_message = "timeout", f"no end within {timeout_s:g} s"
    except aiohttp.ClientError as error:
        outcome.error, outcome.error_message = "connection_error", str(error)
    except msgspec.DecodeError as error:
        outcome.error, outcome.error_message = "bad_stream", str(error)
    outcome.end_s = time.perf_counter() - sent
    return outcome


async def _read_stream(stream: aiohttp.StreamReader, outcome: Outcome, sent: float) -> None:
    async for data in (events := _event_data(stream)):
        if data == b"[DONE]":
            if outcome.finish_reason is None:
                raise _Failed("incomplete_stream", "the stream ended with no finish_reason")
            return await _expect_end(events)
        event = _EVENT.decode(data)
        if event.error is not None:
            if outcome.finish_reason is not None:
                raise _Failed("bad_stream", "an error followed the finish_reason")
            await _expect_end(events)
            raise _failure(event.error, "stream_error")
        if event.usage:
            outcome.prompt_tokens = event.usage.prompt_tokens
            outcome.output_tokens = event.usage.completion_tokens
        for choice in event.choices or ():
            if choice.logprobs:
                _note_rivals(choice.logprobs.content or [], outcome)
            if choice.delta and choice.delta.content:
                outcome.text += choice.delta.content
                outcome.chunk_times_s.append(time.perf_counter() - sent)
            outcome.finish_reason = choice.finish_reason or outcome.finish_reason
    raise _Failed("incomplete_stream", "the stream ended with no [DONE]")


async def _expect_end(events: AsyncIterator[bytes]) -> None:
    """Fails if another event follows the request's outcome. A broken connection is fine by then."""
    with suppress(aiohttp.ClientError):
        async for data in events:
            if data != b"[DONE]":
                raise _Failed("bad_stream", "the stream went on after its end")


def _note_rivals(tokens: list[_Token], outcome: Outcome) -> None:
    start = len(outcome.text)
    for token in tokens:
        outcome.rivals += (
            Rival(start, token.token, other.token, abs(token.logprob - other.logprob))
            for other in token.top_logprobs
            if other != _Token(token.token, token.logprob)
        )
        start += len(token.token)


async def _event_data(stream: aiohttp.StreamReader) -> AsyncIterator[bytes]:
    """The data of each server-sent event. Comments and other fields are skipped."""
    unfinished = b""
    data: list[bytes] = []
    async for received in stream.iter_any():
        *lines, unfinished = (unfinished + received).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                data.append(line.removeprefix(b"data:").strip())
            elif data and not line.strip():
                yield b"\n".join(data)
                data = []


def _refusal(status: int, body: bytes) -> _Failed:
    try:
        error = _EVENT.decode(body).error
    except msgspec.DecodeError:  # a proxy's own page, say
        error = None
    return _failure(error or body[:200].decode(errors="replace"), f"http_{status}")


def _failure(error: _Error | str, default_code: str) -> _Failed:
    if isinstance(error, str):
        return _Failed(default_code, error)
    return _Failed(error.code if isinstance(error.code, str) else default_code, error.message or "")
