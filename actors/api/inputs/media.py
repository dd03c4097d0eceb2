"""Downloads a request's images, within one deadline and one size cap, from permitted hosts.

Each hop's host is resolved here, once, and the connection goes to the addresses that were judged.
So neither a redirect nor a name that changes its answer leads anywhere that a URL could not.
A proxy chooses the address itself, so with one, all of a name's addresses must be permitted.
"""

import asyncio
import io
import re
import socket
import zlib
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from ipaddress import IPv4Address, ip_address
from urllib.parse import quote, urljoin, urlsplit

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from yarl import URL

from actors.api.errors import ApiError
from actors.api.inputs.tenancy import FairSemaphore
from conf.hosts import Address, AllowedHosts, literal_address

DEADLINE_S = 10.0
MAX_BYTES = 64 * 2**20
MAX_REDIRECTS = 5
MAX_URL_LENGTH = 16384
# A limit for each request, so that one slow host cannot take all the connections.
CONNECTIONS_PER_REQUEST = 8
CONNECTIONS = 256

_PIECE_BYTES = 2**16
_REDIRECTS = (301, 302, 303, 307, 308)
# Some large hosts refuse a library's default user agent.
_HEADERS = {"User-Agent": "vigil-serve", "Accept": "image/*, */*", "Accept-Encoding": "identity"}
_URL_PUNCTUATION = "%/?:@!$&'()*+,;=[]"
# Stands for an address that only the proxy knows. Only a host's name, or 0.0.0.0/0, permits it.
_UNKNOWN_ADDRESS = IPv4Address(0)

Resolver = Callable[[str], Awaitable[Sequence[Address]]]
# Waits until that many more bytes may be held, or raises ApiError.
TakeMemory = Callable[[int], Awaitable[None]]

# A lookup cannot be cancelled, so slow ones get threads that nothing else is waiting for.
_lookups = ThreadPoolExecutor(32, thread_name_prefix="dns")


async def system_resolver(host: str) -> list[Address]:
    found = await asyncio.get_running_loop().run_in_executor(
        _lookups, socket.getaddrinfo, host, None, socket.AF_UNSPEC, socket.SOCK_STREAM
    )
    return [ip_address(address[0]) for *_, address in found]


class _Refusal(Exception):
    """A refused download. The message is written to follow the name of the field."""

    def __init__(self, problem: str, status: int = 400) -> None:
        super().__init__(problem)
        self.status = status


@dataclass
class _Allowance:
    """What one request's downloads share."""

    deadline: float
    connections: asyncio.Semaphore
    max_bytes: int
    take_memory: TakeMemory | None
    tenant: str
    used_bytes: int = 0

    def check(self, size: int) -> None:
        if self.used_bytes + size > self.max_bytes:
            limit = f"{self.max_bytes / 2**20:g} MiB"
            raise _Refusal(f"takes the request's downloads past their limit of {limit}", 413)

    def spend(self, size: int) -> None:
        self.check(size)
        self.used_bytes += size

    async def take(self, size: int) -> None:
        if size > 0 and self.take_memory is not None:
            await self.take_memory(size)


class MediaFetcher:
    """Keeps no connection, cookie or address between downloads, so it needs no closing."""

    def __init__(
        self,
        allowed_hosts: Sequence[str],
        *,
        proxy: str | None = None,
        resolver: Resolver = system_resolver,
        deadline_s: float = DEADLINE_S,
        max_bytes: int = MAX_BYTES,
    ) -> None:
        self._allowed = AllowedHosts(allowed_hosts)
        self._proxy = proxy
        self._route = " (api.media_proxy)" if proxy else "; no proxy was used (api.media_proxy)"
        self._resolve = resolver
        self._deadline_s = deadline_s
        self._max_bytes = max_bytes
        self._connections = FairSemaphore(CONNECTIONS)

    async def fetch(
        self,
        urls: Sequence[tuple[str, str]],
        take_memory: TakeMemory | None = None,
        tenant: str = "",
    ) -> list[bytes]:
        """The body of each (url, param), in order.

        The first to fail raises an ApiError that names its param. That, or cancellation, closes
        the connections of the others.
        """
        allowance = _Allowance(
            asyncio.get_running_loop().time() + self._deadline_s,
            asyncio.Semaphore(CONNECTIONS_PER_REQUEST),
            self._max_bytes,
            take_memory,
            tenant,
        )
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._download(*each, allowance)) for each in urls]
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return [task.result() for task in tasks]

    async def _download(self, url: str, param: str, allowance: _Allowance) -> bytes:
        status = 400
        try:
            async with (
                asyncio.timeout_at(allowance.deadline),
                allowance.connections,
                self._connections.hold(allowance.tenant),
            ):
                return await self._follow(url, allowance)
        except _Refusal as refusal:
            status, problem = refusal.status, str(refusal)
        except TimeoutError:
            problem = f"was not downloaded within the {self._deadline_s:g} s that a request has"
            problem += self._route
        except aiohttp.ClientSSLError as error:
            problem = f"could not be downloaded: {_cause(error)}"
        except aiohttp.ClientConnectorError as error:
            target = "the proxy" if self._proxy else f"{error.host}:{error.port}"
            problem = f"could not be downloaded: cannot connect to {target}{self._route}"
        except (aiohttp.ClientError, OSError, ValueError, zlib.error) as error:
            problem = f"could not be downloaded: {_cause(error)}"
        raise ApiError(status, f"{param} {problem}", code="invalid_image_url", param=param)

    async def _follow(self, location: str, allowance: _Allowance) -> bytes:
        for hop in range(MAX_REDIRECTS + 1):
            try:
                url = _parse(location)
                addresses = await self._permitted_addresses(url)
            except _Refusal as refusal:
                raise _Refusal(f"redirects to a URL that {refusal}") if hop else refusal from None
            async with (
                _session(None if self._proxy else _Pinned(addresses)) as session,
                session.get(url, allow_redirects=False, proxy=self._proxy) as response,
            ):
                if response.status == 200:
                    # Closed at once on an error, whose traceback would keep the bytes.
                    with io.BytesIO() as data:
                        return await _read(response, allowance, data)
                if response.status not in _REDIRECTS or "Location" not in response.headers:
                    route = " through the proxy (api.media_proxy)" if self._proxy else ""
                    raise _Refusal(f"could not be downloaded{route}: HTTP {response.status}")
                location = urljoin(str(url), response.headers["Location"])
        raise _Refusal(f"redirects more than {MAX_REDIRECTS} times")

    async def _permitted_addresses(self, url: URL) -> list[Address]:
        host = url.raw_host or ""
        literal = literal_address(host)
        try:
            found = await self._resolve(host) if literal is None else [literal]
        except (OSError, UnicodeError) as error:
            if self._proxy and self._allowed.permits(host, _UNKNOWN_ADDRESS):
                return []
            cure = "; the proxy gets such a name only if api.allowed_media_hosts names it"
            problem = f"names {host}, which does not resolve: {_cause(error)}"
            raise _Refusal(problem + (cure if self._proxy else self._route)) from None
        permitted = [address for address in found if self._allowed.permits(host, address)]
        if permitted and (not self._proxy or permitted == list(found)):
            return permitted
        # The client must not learn what a name resolves to on this network.
        raise _Refusal(
            f"points at {host}, a loopback, private or link-local host; "
            "the server fetches from one only if api.allowed_media_hosts names it"
        )


def _parse(text: str) -> URL:
    """Parses a URL, and normalizes an address in it so that aiohttp reads it as we do."""
    if len(text) > MAX_URL_LENGTH:
        raise _Refusal(f"is longer than {MAX_URL_LENGTH} characters")
    text = text.strip()
    if not re.match(r"https?://", text, re.IGNORECASE):
        raise _Refusal("is not an http(s) URL")
    try:
        origin, parts = URL(text), urlsplit(text)
        if not origin.raw_host:
            raise ValueError("it has no host")
        if (address := literal_address(origin.raw_host)) is not None:
            origin = origin.with_host(str(address))
        # Escapes stay as they were written: a signed URL is void once they are normalized.
        path, query = (quote(part, _URL_PUNCTUATION) for part in (parts.path, parts.query))
    except ValueError as error:
        raise _Refusal(f"is not valid: {_cause(error)}") from None
    return URL.build(
        scheme=origin.scheme,
        authority=origin.raw_authority,
        path=path,
        query_string=query,
        encoded=True,
    )


class _Pinned(AbstractResolver):
    def __init__(self, addresses: Sequence[Address]) -> None:
        self._addresses = addresses

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        return [
            ResolveResult(
                hostname=host,
                host=str(address),
                port=port,
                family=socket.AF_INET if address.version == 4 else socket.AF_INET6,
                proto=0,
                flags=socket.AI_NUMERICHOST,
            )
            for address in self._addresses
        ]

    async def close(self) -> None:
        pass


def _session(resolver: AbstractResolver | None) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(resolver=resolver, use_dns_cache=False),
        headers=_HEADERS,
        read_bufsize=2**15,
        cookie_jar=aiohttp.DummyCookieJar(),
        trust_env=False,
        auto_decompress=False,
        max_field_size=MAX_URL_LENGTH,
    )


async def _read(response: aiohttp.ClientResponse, allowance: _Allowance, data: io.BytesIO) -> bytes:
    """Reads the body. A compressed one counts as the larger of its two sizes."""
    allowance.check(response.content_length or 0)
    encoding = response.headers.get("Content-Encoding", "").lower()
    if encoding in ("br", "zstd", "compress"):
        raise _Refusal(f"came with Content-Encoding {encoding}, which was not asked for")
    # Object stores send what was uploaded, whatever is asked for.
    packed = encoding in ("gzip", "x-gzip", "deflate")
    unpacker = zlib.decompressobj(zlib.MAX_WBITS | 32) if packed else None
    # Reserve a known length at once, since downloads that each held a part could deadlock.
    await allowance.take(taken := response.content_length or 0)

    async def keep(piece: bytes) -> None:
        await allowance.take(min(len(piece), data.tell() + len(piece) - taken))
        data.write(piece)

    async for sent in response.content.iter_chunked(_PIECE_BYTES):
        allowance.spend(len(sent))
        if unpacker is None:
            await keep(sent)
            continue
        paid = len(sent)
        while piece := unpacker.decompress(sent, _PIECE_BYTES):
            allowance.spend(max(0, len(piece) - paid))
            await keep(piece)
            sent, paid = unpacker.unconsumed_tail, max(0, paid - len(piece))
            await asyncio.sleep(0)
        if unpacker.eof:
            break
    if unpacker is not None and not unpacker.eof:
        raise _Refusal("could not be downloaded: its compressed body is cut short")
    if not data.tell():
        raise _Refusal("holds no data")
    return data.getvalue()


def _cause(error: Exception) -> str:
    """Describes an error, without addresses or the bytes of an answer that was not HTTP."""
    match error:
        case aiohttp.ClientSSLError():
            return f"TLS failed: {error.os_error}"
        case aiohttp.ClientHttpProxyError():
            return f"the proxy answered HTTP {error.status} (api.media_proxy)"
        case aiohttp.ClientResponseError():
            return "the answer is not valid HTTP"
        case aiohttp.ClientPayloadError():
            return "its body is cut short"
        case aiohttp.ServerDisconnectedError():
            return "the host closed the connection"
    # Python's messages may quote the input, lone surrogates and all.
    return str(error)[:200].encode(errors="replace").decode() or type(error).__name__
