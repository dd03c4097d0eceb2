"""Reads a request's body within the memory budget, and within a deadline."""

import asyncio
import io
import zlib
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from aiohttp import hdrs, web

from actors.api.errors import ApiError
from actors.api.memory.budget import MemoryAccount
from actors.api.memory.footprint import DECODING_COPIES
from actors.api.parsing.body import MAX_BODY_BYTES
from supervisor.runtime.clock import AwakeClock

PIECE_BYTES = 2**15
# How far an upload may fall behind the slowest pace. Being ahead never earns more than this.
UPLOAD_TIMEOUT_S = 20.0
SLOWEST_BYTES_PER_S = 8 * 2**10
# While other requests wait for memory, an upload must fill what it holds at this pace.
_CONTENDED_FILL_S = 60.0
_LOOK_S = 1.0
_INFLATED_PIECE_BYTES = 2**16
_BODY = "the request's body"


class Upload:
    """Reads one body. While it waits for memory it reads nothing, so TCP holds the client back."""

    def __init__(self, request: web.Request, account: MemoryAccount, clock: AwakeClock) -> None:
        self._request = request
        self._account = account
        self._clock = clock
        self._most = min(MAX_BODY_BYTES, account.budget.largest_request // (1 + DECODING_COPIES))
        self._encoding = request.headers.get(hdrs.CONTENT_ENCODING, "").strip().lower()
        # The body's whole size, if that is known. For a compressed body it is an estimate.
        self._expected = request.content_length or 0
        self._left_s = UPLOAD_TIMEOUT_S
        # The time spent waiting for the client, and the bytes that came, since the last look.
        self._waited_s, self._came = 0.0, 0

    async def read(self) -> bytes:
        """The body after decompression, which the account then holds. Raises ApiError."""
        self._check_size(self._expected)
        pieces = self._received()
        if self._encoding in ("gzip", "x-gzip", "deflate"):
            pieces = self._inflated(pieces)
        elif self._encoding not in ("", "identity"):
            message = f"Content-Encoding {self._encoding[:40]!a} is not read; use gzip, or none"
            raise ApiError(415, message)
        with io.BytesIO() as body:
            async with aclosing(pieces):
                async for piece in pieces:
                    await self._reserve(body.tell() + len(piece))
                    body.write(piece)
            await self._account.resize(body.tell(), _BODY)
            return body.getvalue()

    async def _reserve(self, size: int) -> None:
        """Reserves the expected size at once, since uploads that each held a part could deadlock.

        The size is reserved only once the body is really arriving, since headers cost a client
        nothing.
        """
        self._check_size(size)
        if size > (held := self._account.held):
            if size >= PIECE_BYTES:
                size = min(self._expected if self._expected >= size else 2 * size, self._most)
            await self._account.take(size - held, _BODY, spare=size * DECODING_COPIES)

    def _check_size(self, size: int) -> None:
        if size > self._most:
            why = f" ({self._account.budget.setting})" if self._most < MAX_BODY_BYTES else ""
            raise ApiError(413, f"The body is over the limit of {self._most:,} bytes{why}")

    async def _received(self) -> AsyncGenerator[bytes, None]:
        content, total = self._request.content, 0
        while not content.at_eof():
            piece = content.read_nowait(PIECE_BYTES) or await self._wait_for_piece()
            self._check_size(total := total + len(piece))
            self._came += len(piece)
            self._left_s = min(UPLOAD_TIMEOUT_S, self._left_s + len(piece) / SLOWEST_BYTES_PER_S)
            if piece:
                yield piece

    async def _wait_for_piece(self) -> bytes:
        """The next piece. Empty after a short wait, or at the body's end."""
        if self._left_s <= 0:
            pace = f"{SLOWEST_BYTES_PER_S // 2**10} KiB a second"
            message = f"The body stopped coming, or fell {UPLOAD_TIMEOUT_S:g} s behind {pace}"
            raise ApiError(408, message, code="upload_timeout")
        if self._waited_s >= _LOOK_S:
            budget, held = self._account.budget, self._account.held
            is_slow = self._came / self._waited_s < held / _CONTENDED_FILL_S
            if budget.contended and held >= PIECE_BYTES and is_slow:
                raise budget.refusal("a body that comes so slowly")
            self._waited_s, self._came = 0.0, 0
        since, piece = self._clock.now(), b""
        with suppress(TimeoutError):
            async with self._clock.timeout(_LOOK_S):
                piece = await self._request.content.read(PIECE_BYTES)
        waited_s = self._clock.now() - since
        self._left_s -= waited_s
        self._waited_s += waited_s
        return piece

    async def _inflated(self, pieces: AsyncGenerator[bytes, None]) -> AsyncGenerator[bytes, None]:
        """Decompresses the body. aiohttp could, but it would go on after the body is refused."""
        inflater, length = None, self._request.content_length or 0
        received = inflated = 0
        try:
            async with aclosing(pieces):
                async for packed in pieces:
                    more, received = True, received + len(packed)
                    while more:
                        if inflater is None or (
                            inflater.eof and packed
                        ):  # gzip files may be joined
                            inflater = zlib.decompressobj(self._window_bits(packed))
                        piece = inflater.decompress(packed, _INFLATED_PIECE_BYTES)
                        packed = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
                        more = bool(packed or (piece and not inflater.eof))
                        inflated += len(piece)
                        # With a margin, or an estimate that creeps up would wait again and again.
                        self._expected = int(
                            1.1 * inflated * length / max(1, received - len(packed))
                        )
                        yield piece
                        await asyncio.sleep(0)
        except zlib.error as error:
            raise ApiError(400, f"The body is not valid {self._encoding}: {error}") from None
        if inflater is not None and not inflater.eof:
            raise ApiError(400, f"The body is not valid {self._encoding}: it is cut short")

    def _window_bits(self, start: bytes) -> int:
        if self._encoding != "deflate":
            return zlib.MAX_WBITS | 16
        # Some clients leave out the zlib header, whose low bits name the method.
        return zlib.MAX_WBITS if start[0] & 0xF == zlib.DEFLATED else -zlib.MAX_WBITS
