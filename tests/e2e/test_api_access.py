"""The key, and the origins of browsers' pages."""

import http.client
import json
import socket
from urllib.parse import urlsplit

import openai
import pytest

from actors.api.http.routes import Routes
from tests.e2e.api_harness import KEY, ORIGIN, call
from tests.e2e.harness import chat, client_of, idle, until


def test_every_route_but_the_probes_needs_the_key(guarded_server):
    table = Routes.table(Routes.__new__(Routes))
    routes = [(each.method, each.path.replace("{id:.+}", "alias")) for each in table]
    routes += [("POST", "/invocations"), ("GET", "/health/../v1/models"), ("OPTIONS", "/tokenize")]
    statuses = {
        path: call(guarded_server, path, method=method, headers={}).status
        for method, path in routes
    }
    assert len(statuses) > 9
    unguarded = {path: status for path, status in statuses.items() if status != 401}
    assert unguarded == {"/health": 200, "/ready": 200, "/metrics": 200}


@pytest.mark.parametrize("wrong", [KEY[:-1], KEY + "0", KEY.upper()])
def test_a_wrong_key_raises_the_clients_authentication_error(guarded_server, wrong):
    with pytest.raises(openai.AuthenticationError) as caught:
        client_of(guarded_server, api_key=wrong).models.list()
    assert caught.value.code == "invalid_api_key"
    assert wrong not in caught.value.message


@pytest.mark.parametrize(
    ("authorization", "status"),
    [(f"bearer  {KEY}", 200), (KEY, 401), ("Bearer ", 401), ("Bearer \xe9", 401)],
)
def test_only_a_bearer_header_with_the_key_passes(guarded_server, authorization, status):
    headers = {"Authorization": authorization}
    assert call(guarded_server, "/v1/models", headers=headers).status == status


async def test_the_key_is_in_no_log_and_no_admin_answer(guarded_server):
    # A key read from a Windows file brings a CR along, and the header cannot be parsed.
    url = urlsplit(guarded_server.url)
    with socket.create_connection((url.hostname, url.port)) as connection:
        head = f"GET /v1/models HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {KEY}\r\r\n\r\n"
        connection.sendall(head.encode())
        assert b" 400 " in connection.recv(64)
    await until(lambda: "malformed request" in guarded_server.log())
    topics = ("actors", "requests", "events", "transfer", "quarantine")
    answers = json.dumps([guarded_server.admin(f"/admin/{topic}") for topic in topics])
    assert KEY not in guarded_server.log() + answers


@pytest.mark.parametrize(
    ("head", "words"),
    [
        (f"GET /v1/models HTTP/1.1\r\nAuthorization: Bearer {KEY}\r\r\n", "not valid HTTP"),
        (f"GET /v1/models HTTP/1.1\r\nAuthorization: {KEY * 999}\r\n", "over 8,190 bytes"),
        ("Hello there\r\n", "not valid HTTP"),
    ],
    ids=["bad header", "long header", "no HTTP"],
)
def test_bad_http_gets_openais_error_body_without_its_own_bytes(guarded_server, head, words):
    url = urlsplit(guarded_server.url)
    with socket.create_connection((url.hostname, url.port)) as connection:
        connection.sendall(f"{head}\r\n".encode())
        response = http.client.HTTPResponse(connection)
        response.begin()
        error = json.load(response)["error"]
    assert (response.status, error["type"]) == (400, "invalid_request_error")
    assert words in error["message"]
    assert KEY not in error["message"]
    assert response.headers["x-request-id"]


def test_a_wrong_method_is_told_the_right_one(guarded_server):
    reply = call(guarded_server, "/v1/completions")
    assert (reply.status, reply.headers["Allow"]) == (405, "POST")
    assert reply.json["error"]["type"] == "invalid_request_error"


async def test_a_body_that_is_not_the_gzip_it_claims_leaves_no_traceback_in_the_log(tiny_server):
    before = len(tiny_server.log())
    reply = call(tiny_server, "/tokenize", b"not gzip", headers={"Content-Encoding": "gzip"})
    assert reply.status == 400
    assert "gzip" in reply.json["error"]["message"]
    await idle(tiny_server)
    assert "Traceback" not in tiny_server.log()[before:]


def test_a_listed_origin_may_call_from_a_browser_and_read_errors_and_streams(guarded_server):
    route, page = "/v1/chat/completions", {"Origin": ORIGIN}
    asks = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization,x-stainless-os",
    }
    preflight = call(guarded_server, route, method="OPTIONS", headers=page | asks)
    assert preflight.headers["Access-Control-Allow-Headers"] == "authorization,x-stainless-os"
    keyless = call(guarded_server, route, chat(), headers=page)
    with_key = page | {"Authorization": f"Bearer {KEY}"}
    stream = call(guarded_server, route, chat(stream=True), headers=with_key)
    assert [
        (reply.status, reply.headers["Access-Control-Allow-Origin"])
        for reply in (preflight, keyless, stream)
    ] == [(204, ORIGIN), (401, ORIGIN), (200, ORIGIN)]


def test_no_other_origin_may_and_by_default_none(guarded_server, tiny_server):
    for server, origin in [(guarded_server, f"{ORIGIN}.example.org"), (tiny_server, ORIGIN)]:
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        for method in ("OPTIONS", "GET"):
            reply = call(server, "/health", method=method, headers=headers)
            assert "Access-Control-Allow-Origin" not in reply.headers
