"""Requests that cost a server far more memory than they cost their client.

Each function sends many at once to a server of our own, and counts how they ended: by HTTP
status, or as "held" if the server still waited for the body, or "cut" if it only hung up.
"""

import asyncio
import gzip
import io
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from contextlib import closing
from functools import cache, partial
from urllib.parse import urlsplit

import aiohttp
import msgspec

from supervisor.drill.client import open_session
from supervisor.drill.server import Server

Ends = Counter[int | str]

# Just within the limit on a body.
BODY_BYTES = 63 * 2**20
_PIECE = b" " * 2**16
_PATH = "/v1/completions"


async def unfinished_uploads(server: Server, count: int, sent_bytes: int, hold_s: float) -> Ends:
    """Each upload announces more than BODY_BYTES, sends `sent_bytes`, and ends after `hold_s`."""
    url = urlsplit(server.url)
    head = f"POST {_PATH} HTTP/1.1\r\nHost: {url.netloc}\r\nContent-Length: {BODY_BYTES + 1}\r\n"
    head += f"Authorization: Bearer {server.api_key}\r\n\r\n"

    async def send(writer: asyncio.StreamWriter) -> None:
        writer.write(head.encode())
        for start in range(0, sent_bytes, len(_PIECE)):
            writer.write(_PIECE[: sent_bytes - start])
            await writer.drain()
            await asyncio.sleep(0)

    async def upload() -> int | str:
        reader, writer = await asyncio.open_connection(url.hostname, url.port)
        with closing(writer):
            sender = asyncio.create_task(send(writer))
            try:
                line = await asyncio.wait_for(reader.readline(), hold_s)
            except TimeoutError:
                return "held"
            finally:
                sender.cancel()
                await asyncio.gather(sender, return_exceptions=True)  # the reader sees a break too
                writer.transport.abort()
        return int(line.split()[1]) if line else "cut"

    return await _count(upload for _ in range(count))


async def compressed_bodies(server: Server, count: int) -> Ends:
    """Each body is 64 KB of gzip that expands to a prompt of BODY_BYTES."""
    body = await asyncio.to_thread(_compressed_body)
    return await post_all(server, _PATH, [body] * count, {"Content-Encoding": "gzip"})


async def wide_answers(server: Server, count: int, prompt_tokens: int, choices: int = 128) -> Ends:
    """Each request asks for its prompt echoed in every choice, with 20 alternatives a token."""
    prompt = [10 + place % 200 for place in range(prompt_tokens)]
    fields = {"prompt": prompt, "n": choices, "echo": True, "logprobs": 20, "max_tokens": 1}
    return await post_all(server, _PATH, [msgspec.json.encode(fields)] * count)


async def post_all(
    server: Server, path: str, bodies: Iterable[bytes], headers: dict[str, str] | None = None
) -> Ends:
    """Reads each answer to its end, and keeps none."""
    async with open_session(server.api_key) as session:

        async def post(body: bytes) -> int:
            async with session.post(
                server.url + path, data=io.BytesIO(body), headers=headers
            ) as response:
                async for _ in response.content.iter_any():
                    pass
                return response.status

        return await _count(partial(post, body) for body in bodies)


def describe(ends: Ends) -> str:
    return ", ".join(f"{count:,} {end}" for end, count in ends.most_common())


async def _count(requests: Iterable[Callable[[], Awaitable[int | str]]]) -> Ends:
    async def end(request: Callable[[], Awaitable[int | str]]) -> int | str:
        try:
            return await request()
        except (ConnectionError, aiohttp.ClientError):
            return "cut"

    return Counter(await asyncio.gather(*map(end, requests)))


@cache
def _compressed_body() -> bytes:
    return gzip.compress(b'{"prompt":"%b"}' % (b"a" * BODY_BYTES))
