"""Every URL here, and every answer of the resolver, leads to this file's own loopback server."""

import asyncio
import gzip
import socket
import tracemalloc
import zlib
from ipaddress import ip_address

import pytest
from aiohttp import web

from actors.api.errors import ApiError
from actors.api.inputs import media
from actors.api.inputs.media import MediaFetcher

LOOPBACK = ip_address("127.0.0.1")
BODY = bytes(range(256)) * 4000


class Host:
    def __init__(self):
        self.requests, self.lookups = [], []
        self.open = 0
        self.release = asyncio.Event()
        self._changed = asyncio.Event()

    def url(self, path, host="images.test"):
        return f"http://{host}:{self.port}{path}"

    async def resolve(self, host):
        self.lookups.append(host)
        if host == "missing.test":
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [LOOPBACK]

    async def fetch(self, *urls, allowed=("images.test",), **options):
        fetcher = MediaFetcher(allowed, **{"resolver": self.resolve, **options})
        return await fetcher.fetch([(url, f"image[{i}]") for i, url in enumerate(urls)])

    async def refusal(self, *urls, **options):
        with pytest.raises(ApiError) as caught:
            await self.fetch(*urls, **options)
        assert 400 <= caught.value.status < 500
        assert caught.value.message.encode().startswith(caught.value.param.encode())
        return caught.value

    async def until_open(self, count):
        async with asyncio.timeout(10):
            while self.open != count:
                self._changed.clear()
                await self._changed.wait()

    async def handle(self, request):
        self.requests.append(request)
        self.open += 1
        self._changed.set()
        try:
            return await self._answer(request)
        finally:
            self.open -= 1
            self._changed.set()

    async def _answer(self, request):
        if request.method == "CONNECT":
            return self.tunnel
        match request.path:
            case "/image":
                return web.Response(body=BODY)
            case "/redirect":
                headers = {"Location": request.query.get("to", "/redirect"), "Set-Cookie": "a=b"}
                return web.Response(status=302, headers=headers)
            case "/prepared":
                return self.prepared
            case "/missing":
                return web.Response(status=404)
            case "/held":
                await self.release.wait()
            case "/endless" | "/trickle":
                response = web.StreamResponse()
                await response.prepare(request)
                while True:
                    await response.write(BODY if request.path == "/endless" else b"x")
                    await asyncio.sleep(0.01)
            case "/cut" | "/not-http":
                cut = b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\nabc"
                request.transport.write(cut if request.path == "/cut" else b"a banner\r\n\r\n")
                request.transport.close()
        return web.Response(text=request.raw_path)


@pytest.fixture
async def host():
    host = Host()
    runner = web.ServerRunner(web.Server(host.handle, handler_cancellation=True))
    await runner.setup()
    await web.TCPSite(runner, str(LOOPBACK), 0).start()
    host.port = runner.addresses[0][1]
    yield host
    await runner.cleanup()


async def test_bodies_come_back_in_the_order_of_their_urls(host):
    assert await host.fetch(host.url("/image"), host.url("/b")) == [BODY, b"/b"]


async def test_the_connection_goes_to_the_address_that_was_judged_under_the_urls_name(host):
    await host.fetch(host.url("/image"))
    assert host.lookups == ["images.test"]
    assert host.requests[0].host == f"images.test:{host.port}"


async def test_of_a_names_addresses_only_the_permitted_are_tried(host):
    other = ip_address("127.0.0.2")

    async def resolver(name):
        return [LOOPBACK, other]

    with socket.socket() as not_listening:
        not_listening.bind((str(other), host.port))
        error = await host.refusal(host.url("/image"), allowed=[str(other)], resolver=resolver)
    assert "cannot connect" in error.message
    assert not host.requests


async def test_the_systems_resolver_is_the_default(host):
    fetcher = MediaFetcher(["127.0.0.1"])
    assert await fetcher.fetch([(host.url("/image", "localhost"), "image")]) == [BODY]


@pytest.mark.parametrize(
    "name",
    ["other.test", "127.0.0.1", "127.1", "2130706433", "0x7f.0.0.1", "0177.0.0.1", "127.0.0.1.",
     "[::ffff:127.0.0.1]", "[::ffff:7f00:1]", "images.test@127.0.0.1"],
)  # fmt: skip
async def test_loopback_in_any_spelling_is_refused_before_connecting_unless_named(host, name):
    error = await host.refusal(host.url("/image", name))
    assert "api.allowed_media_hosts" in error.message
    assert not host.requests
    assert await host.fetch(host.url("/image", name), allowed=["127.0.0.0/8"]) == [BODY]


@pytest.mark.parametrize("name", ["other.test", "127.1"])
async def test_a_redirect_is_judged_like_the_first_url(host, name):
    error = await host.refusal(host.url("/redirect?to=" + host.url("/image", name)))
    assert "redirects to" in error.message and "api.allowed_media_hosts" in error.message
    assert [request.path for request in host.requests] == ["/redirect"]


async def test_a_redirect_carries_neither_cookies_nor_another_hosts_password(host):
    url = host.url("/redirect?to=" + host.url("/image", "b.test"), "me:secret@a.test")
    assert await host.fetch(url, allowed=["*.test"]) == [BODY]
    assert ["Authorization" in request.headers for request in host.requests] == [True, False]
    assert await host.fetch(host.url("/redirect?to=image")) == [BODY]
    assert not any("Cookie" in request.headers for request in host.requests)


async def test_a_redirect_loop_ends(host):
    assert "more than 5 times" in (await host.refusal(host.url("/redirect"))).message


async def test_a_file_url_is_refused_also_behind_a_redirect(host, tmp_path):
    (file := tmp_path / "image.png").write_bytes(BODY)
    for url in (file.as_uri(), str(file), host.url("/redirect?to=" + file.as_uri())):
        assert "not an http(s) URL" in (await host.refusal(url)).message


async def test_a_proxy_in_the_environment_is_not_used(host, monkeypatch):
    monkeypatch.setenv("http_proxy", host.url("", "127.0.0.1"))
    monkeypatch.setenv("no_proxy", "")
    # A proxy is sent the whole URL.
    assert await host.fetch(host.url("/direct")) == [b"/direct"]


async def test_escapes_are_sent_as_written_and_other_characters_are_escaped(host):
    (path,) = await host.fetch(host.url("/a%2Fb/é x.png?sig=a%2Fb%3D%7e+c#top"))
    assert path == b"/a%2Fb/%C3%A9%20x.png?sig=a%2Fb%3D%7e+c"


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("http://", "not valid"),
        ("http://[::1", "not valid"),
        ("http://images.test:99999/", "not valid"),
        ("http://images.test:{port}/\ud800", "not valid"),
        ("http://images.test:{port}/" + "a" * 20000, "longer than"),
        ("http://missing.test:{port}/", "does not resolve"),
        ("http://images.test:{port}/missing", "HTTP 404"),
        ("http://images.test:{port}/cut", "cut short"),
        ("http://images.test:{port}/not-http", "not valid HTTP"),
        ("https://images.test:{port}/image", "TLS failed"),
    ],
    ids=lambda value: ascii(value[:40]),
)
async def test_a_failed_download_names_its_field_and_its_cause(host, url, words):
    error = await host.refusal(host.url("/image"), url.format(port=host.port))
    assert error.param == "image[1]"
    assert words in error.message


async def test_a_host_that_trickles_meets_the_deadline_and_is_hung_up_on(host):
    error = await host.refusal(host.url("/trickle"), deadline_s=0.2)
    assert "within the 0.2 s" in error.message
    await host.until_open(0)


async def test_the_deadline_covers_the_lookup(host):
    async def resolver(name):
        await asyncio.Event().wait()

    error = await host.refusal(host.url("/image"), resolver=resolver, deadline_s=0.01)
    assert "within" in error.message


async def test_the_size_cap_is_for_a_requests_images_together(host):
    urls = [host.url("/image")] * 3
    assert await host.fetch(*urls, max_bytes=3 * len(BODY)) == [BODY] * 3
    assert (await host.refusal(*urls, max_bytes=3 * len(BODY) - 1)).status == 413
    assert (await host.refusal(host.url("/endless"), max_bytes=3 * len(BODY))).status == 413


@pytest.mark.parametrize(("name", "pack"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
async def test_a_compressed_transfer_is_unpacked_unless_it_is_cut_short(host, name, pack):
    host.prepared = web.Response(body=pack(BODY), headers={"Content-Encoding": name})
    assert await host.fetch(host.url("/prepared"), max_bytes=len(BODY)) == [BODY]
    host.prepared = web.Response(body=pack(BODY)[:-9], headers={"Content-Encoding": name})
    assert "cut short" in (await host.refusal(host.url("/prepared"))).message


async def test_a_small_transfer_that_unpacks_past_the_cap_is_refused_in_little_memory(host):
    packed = gzip.compress(bytes(32 * 2**20))
    host.prepared = web.Response(body=packed, headers={"Content-Encoding": "gzip"})
    tracemalloc.start()
    try:
        error = await host.refusal(host.url("/prepared"), max_bytes=2**20)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert error.status == 413
    assert peak < 4 * 2**20


async def test_one_request_leaves_connections_for_the_others(host, monkeypatch):
    monkeypatch.setattr(media, "CONNECTIONS", media.CONNECTIONS_PER_REQUEST + 1)
    fetcher = MediaFetcher(["images.test"], resolver=host.resolve)
    many = asyncio.create_task(fetcher.fetch([(host.url("/held"), "image")] * 20))
    await host.until_open(media.CONNECTIONS_PER_REQUEST)
    assert await fetcher.fetch([(host.url("/image"), "image")]) == [BODY]
    assert host.open == media.CONNECTIONS_PER_REQUEST
    host.release.set()
    assert await many == [b"/held"] * 20


async def test_a_failure_or_a_cancellation_closes_the_other_downloads(host):
    error = await host.refusal(host.url("/held"), host.url("/missing"))
    assert error.param == "image[1]"
    await host.until_open(0)
    task = asyncio.create_task(host.fetch(host.url("/held"), host.url("/trickle")))
    await host.until_open(2)
    task.cancel()
    await host.until_open(0)


def through(host):
    """The test's server as the proxy. It answers a whole URL as it does that URL's path."""
    return {"proxy": f"http://me:secret@127.0.0.1:{host.port}"}


@pytest.fixture
def closed_port():
    with socket.socket() as not_listening:
        not_listening.bind((str(LOOPBACK), 0))
        yield not_listening.getsockname()[1]


async def test_a_host_that_only_the_proxy_reaches_needs_the_proxy(host, closed_port):
    url = f"http://images.test:{closed_port}/image"
    assert await host.fetch(url, **through(host)) == [BODY]
    [asked] = host.requests
    assert asked.raw_path == url
    assert asked.headers["Proxy-Authorization"] == "Basic bWU6c2VjcmV0"
    message = (await host.refusal(url)).message
    assert message.endswith(f"{closed_port}; no proxy was used (api.media_proxy)")


async def test_the_address_rules_hold_at_each_hop_through_a_proxy(host):
    for url in (host.url("/image", "127.0.0.1"), host.url("/image", "other.test")):
        assert "loopback" in (await host.refusal(url, **through(host))).message
        assert not host.requests
        redirect = host.url(f"/redirect?to={url}")
        assert "loopback" in (await host.refusal(redirect, **through(host))).message
        assert [each.path for each in host.requests] == ["/redirect"]
        host.requests.clear()


async def test_a_proxy_gets_no_name_with_one_forbidden_address(host):
    async def resolver(name):
        return [LOOPBACK, ip_address("127.0.0.2")]

    options = {"allowed": [str(LOOPBACK)], "resolver": resolver, **through(host)}
    assert "loopback" in (await host.refusal(host.url("/image"), **options)).message
    assert not host.requests


async def test_a_name_that_only_the_proxy_resolves_must_be_allowed(host):
    url = host.url("/image", "missing.test")
    assert "api.allowed_media_hosts" in (await host.refusal(url, **through(host))).message
    assert not host.requests
    assert await host.fetch(url, allowed=["*.test"], **through(host)) == [BODY]


async def test_a_proxys_failure_is_named_without_its_address_or_password(host, closed_port):
    proxy = f"http://me:secret@127.0.0.1:{closed_port}"
    message = (await host.refusal(host.url("/image"), proxy=proxy)).message
    assert message.endswith("downloaded: cannot connect to the proxy (api.media_proxy)")
    host.tunnel = web.Response(status=403)
    message = (await host.refusal(f"https://images.test:{host.port}/", **through(host))).message
    assert message.endswith("downloaded: the proxy answered HTTP 403 (api.media_proxy)")
