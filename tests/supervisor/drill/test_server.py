import os
import signal
import socket
from urllib.parse import urlsplit

import pytest

from supervisor.drill.server import Server, ServerError

# Stands in for `python -m supervisor`. Its one actor is ready from the third look on.
MOCK = """
import itertools, json, signal, sys, threading
from http.server import BaseHTTPRequestHandler, HTTPServer

conf = dict(word.split("=") for word in sys.argv if "=" in word)
mode, looks = conf.get("mode"), itertools.count()
print("started with", *sys.argv[1:3], flush=True)
if mode == "broken":
    sys.exit("no such model")
if mode == "deaf":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)

class Handler(BaseHTTPRequestHandler):
    def answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        if self.path == "/ready":
            return self.answer(503 if mode == "unready" else 200, b"{}")
        state = "ready" if next(looks) >= 2 else "starting"
        self.answer(200, json.dumps({"actors": [{"name": "api-0", "state": state}]}).encode())

    def do_POST(self):
        self.answer(200, self.rfile.read(int(self.headers["Content-Length"])))

for name in ("api", "admin"):
    server = HTTPServer((conf[name + ".host"], int(conf[name + ".port"])), Handler)
    threading.Thread(target=server.serve_forever).start()
"""


@pytest.fixture
def cwd(tmp_path):
    (tmp_path / "supervisor.py").write_text(MOCK)
    return tmp_path


def test_the_block_runs_with_every_actor_ready_and_ends_with_sigterm(cwd):
    with Server(cwd=cwd) as server:
        assert server.actors() == {"api-0": {"name": "api-0", "state": "ready"}}
        assert server.admin("/admin/anything", {}) == {}
        assert os.getsid(server.process.pid) == server.process.pid
    assert server.process.returncode == -signal.SIGTERM
    assert "started with --conf conf/epd.toml" in server.log()


def test_its_ports_are_taken_while_it_does_not_listen(cwd):
    with Server("mode=broken", cwd=cwd, wait=False) as server:
        server.process.wait()
        for url in (server.url, server.admin_url):
            with socket.socket() as other, pytest.raises(OSError, match="in use"):
                other.bind(("127.0.0.1", urlsplit(url).port))


def test_a_server_that_ignores_sigterm_is_killed(cwd):
    with Server("mode=deaf", cwd=cwd, stop_timeout_s=0.1) as server:
        pass
    assert server.process.returncode == -signal.SIGKILL


def test_a_server_that_exits_fails_the_wait_with_its_log(cwd):
    with (
        Server("mode=broken", cwd=cwd, wait=False) as server,
        pytest.raises(ServerError, match=r"(?s)exited with status 1.*no such model"),
    ):
        server.wait_ready()


def test_a_server_that_is_never_ready_fails_at_the_deadline_and_is_stopped(cwd):
    server = Server("mode=unready", cwd=cwd, ready_timeout_s=0.5)
    with pytest.raises(ServerError, match="not ready within"), server:
        pass
    assert server.process.returncode is not None


def test_the_urls_follow_an_overridden_address():
    assert Server("api.host=::1", "api.port=1234").url == "http://[::1]:1234"
