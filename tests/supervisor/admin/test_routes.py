import asyncio
from contextlib import asynccontextmanager
from signal import SIGKILL, SIGSTOP
from types import SimpleNamespace

from aiohttp.test_utils import TestClient, TestServer

from supervisor.admin.routes import Question, make_app
from supervisor.tree.spec import Environment, GroupSpec

QUESTION = Question("GET", "/admin/colour", "actor", '["variable", "COLOUR"]')


@asynccontextmanager
async def admin(tree, changes=None, **options):
    trees = SimpleNamespace(
        current=tree.supervisor, others=(), under_way=None, changes=lambda: changes
    )
    async with TestClient(TestServer(make_app(trees, [QUESTION], **options))) as client:

        async def request(method, path, **body):
            response = await client.request(method, f"/admin/{path}", **body)
            return response.status, await response.json()

        yield request


async def test_the_list_has_every_actor_and_no_group_with_its_state_load_and_last_exit(tree):
    toy = tree.toy("a", kind="engine_core", role="decode", devices=("cpu",))
    tree.launch(GroupSpec("decodes", "one_for_one", (toy,)), tree.toy("b", needs="weights"))
    await tree.ready("a")
    tree.signal("a", SIGKILL)
    await tree.ready("a", 1)
    await tree.call("a", "set_load", 3)
    await tree.until(lambda: tree.latest["a"].load.in_flight == 3)

    async with admin(tree) as request:
        a, b = (await request("GET", "actors"))[1]["actors"]
        assert await request("GET", "actors/b") == (200, b)
        events = (await request("GET", "events"))[1]["events"]

    for gap in ("heartbeat_age_s", "longest_heartbeat_gap_s", "longest_progress_gap_s"):
        assert a.pop(gap) >= 0
    assert (a.pop("activity") is None) == (a.pop("progress_age_s") is None)
    assert a == {
        "name": "a",
        "kind": "engine_core",
        "role": "decode",
        "parent": "decodes",
        "state": "ready",
        "host": tree.supervisor.host.name,
        "devices": ["cpu"],
        "pid": tree.pid("a"),
        "restarts": 1,
        "last_exit": {"reason": "crashed", "detail": "killed by SIGKILL", "stack": ""},
        "mailbox_depth": 0,
        "in_flight": 3,
        "counters": {"toys": 1},
        "symptom": None,
    }
    assert (b["state"], b["pid"], b["last_exit"]) == ("starting", None, None)
    assert [each["event"] for each in events] == ["start", "ready", "verdict", "restart", "ready"]


async def test_a_question_gets_its_actors_answer_or_a_503_that_says_why(tree, monkeypatch):
    blue = Environment(variables=(("COLOUR", "blue"),))
    await tree.start(tree.toy("a", "wait_when_restarted", "never", environment=blue))
    async with admin(tree) as request:
        monkeypatch.setattr("supervisor.admin.routes._ANSWER_S", 60)
        assert await request("GET", "colour") == (200, "blue")

        monkeypatch.setattr("supervisor.admin.routes._ANSWER_S", 0.05)
        tree.signal("a", SIGSTOP)
        await tree.until(lambda: tree.latest["a"].process.usage().stopped)
        status, body = await request("GET", "colour")
        assert (status, body["error"]["message"]) == (503, "a gave no answer in 0.05 s")

        tree.signal("a", SIGKILL)
        await tree.noted("a#1 starting")
        status, body = await request("GET", "colour")
        assert (status, body["error"]["message"]) == (503, "a is restarting")


async def test_a_fault_is_injected_only_if_allowed_and_well_formed(tree):
    tree.launch(tree.toy("a"), tree.toy("b", needs="weights"))
    await tree.ready("a")
    crash = b'{"kind": "crash"}'
    async with admin(tree) as request:
        status, body = await request("POST", "actors/a/fault", data=crash)
        assert (status, body["error"]["code"]) == (403, "faults_disabled")

    async with admin(tree, faults=True) as request:
        for method, path, data, expected in [
            ("POST", "actors/nobody/fault", crash, 404),
            ("POST", "actors/b/fault", crash, 503),
            ("POST", "actors/a/fault", b'{"kind": "nan"}', 400),
            ("POST", "actors/a/fault", b'{"kind": "\xff"}', 400),
            ("POST", "actors/a/fault", b"", 400),
            ("GET", "actors/a/fault", None, 405),
            ("GET", "actors/root", None, 404),
            ("GET", "nothing", None, 404),
        ]:
            status, body = await request(method, path, data=data)
            assert (status, set(body["error"])) == (expected, {"message", "type", "code", "param"})
        assert tree.events("fault_injected") == []

        assert (await request("POST", "actors/a/fault", json={"kind": "drop"}))[0] == 200
        assert (await request("POST", "actors/a/fault", data=crash))[0] == 200
    tree.cast("a", "work", "sleep")
    assert (await tree.event("verdict", "a")).detail == "killed by SIGSEGV"


async def test_with_no_key_only_loopback_names_and_the_ports_own_pages_get_in(tree):
    await tree.start(tree.toy("a"))
    async with admin(tree, faults=True) as request:
        for headers, code in [
            ({"Host": "localhost:9"}, None),
            ({"Host": "[::1]:9", "Origin": "http://[::1]:9"}, None),
            ({"Host": "rebound.example"}, "foreign_host"),
            ({"Host": "localhost.rebound.example:9"}, "foreign_host"),
            ({"Host": "[::1"}, "foreign_host"),
            ({"Origin": "http://elsewhere.example"}, "foreign_origin"),
            ({"Host": "localhost:9", "Origin": "http://localhost:10"}, "foreign_origin"),
        ]:
            body = {"json": {"kind": "drop"}, "headers": headers}
            status, answer = await request("POST", "actors/a/fault", **body)
            assert (status, answer.get("error", {}).get("code")) == (403 if code else 200, code)
    assert len(tree.events("fault_injected")) == 2


async def test_a_malformed_header_leaves_no_key_in_the_log(tree, caplog):
    await tree.start(tree.toy("a"))
    async with TestServer(make_app(tree.supervisor)) as server:
        reader, writer = await asyncio.open_connection(server.host, server.port)
        writer.write(b"GET / HTTP/1.1\r\nAuthorization : Bearer the-key\r\n\r\n")
        assert b" 400 " in await reader.readline()
        writer.close()
    assert "malformed request" in caplog.text and "the-key" not in caplog.text
