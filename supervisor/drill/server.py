"""Runs a real Vigil on spare loopback ports, for the drill, benchmarks and end-to-end tests."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self

from prometheus_client.parser import text_string_to_metric_families

from supervisor.process.linux import die_with_parent
from supervisor.tree.spec import STANDBY

# The default tree with cheap images, for runs that do not depend on the images' content.
ONE_TILE = "conf/epd-one-tile.toml"

_CHECKOUT = Path(__file__).parents[2]
_POLL_S = 0.05
_CALL_TIMEOUT_S = 60
_LOG_TAIL_LINES = 40
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class ServerError(Exception):
    """The server did not become ready. The message ends with the tail of its log."""


class Server:
    """`with Server("decode.replicas=2") as server:` gives a server that is ready.

    Leaving the block sends SIGTERM, and SIGKILL after `stop_timeout_s`, to the supervisor alone:
    ending its children is the supervisor's job, and a harness that did it would hide a leak.
    """

    process: subprocess.Popen[bytes]

    def __init__(
        self,
        *overrides: str,
        conf: str = "conf/epd.toml",
        module: str = "supervisor",
        wait: bool = True,
        env: Mapping[str, str] | None = None,
        cwd: Path = _CHECKOUT,
        ready_timeout_s: float = 300,
        stop_timeout_s: float = 30,
    ) -> None:
        self._reserved = {section: _reserve_port() for section in ("api", "admin")}
        settings: dict[str, str] = {}
        for section, reserved in self._reserved.items():
            host, port = reserved.getsockname()
            settings |= {f"{section}.host": host, f"{section}.port": str(port)}
        # An override of an address or a port wins, and the URLs follow it.
        settings |= dict(o.partition("=")[::2] for o in overrides)
        self.url = _url(settings["api.host"], settings["api.port"])
        self.admin_url = _url(settings["admin.host"], settings["admin.port"])
        self._command = [sys.executable, "-m", module, "--conf", conf]
        for key, value in settings.items():
            self._command += ["--set", f"{key}={value}"]
        self._wait = wait
        self._env = {**os.environ, **(env or {})}
        self.api_key = self._env.get("VIGIL_API_KEY") or self._env.get("VLLM_API_KEY")
        self._cwd = cwd
        self._ready_timeout_s = ready_timeout_s
        self._stop_timeout_s = stop_timeout_s
        self._final_log: str | None = None

    def __enter__(self) -> Self:
        with tempfile.NamedTemporaryFile("ab", prefix="vigil-", suffix=".log", delete=False) as log:
            self._log_file = Path(log.name)
            self.process = subprocess.Popen(
                self._command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self._cwd,
                env=self._env,
                start_new_session=True,
                # The server has its own session, so nothing else would end it if we were killed.
                preexec_fn=partial(die_with_parent, os.getpid()),
            )
        try:
            if self._wait:
                self.wait_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        try:
            self.process.wait(self._stop_timeout_s)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self._final_log = self.log()
        self._log_file.unlink()
        for reserved in self._reserved.values():
            reserved.close()

    def log(self) -> str:
        """All that the tree has written to stdout and stderr. Works after the block too."""
        if self._final_log is not None:
            return self._final_log
        return self._log_file.read_text(encoding="utf-8", errors="replace")

    def admin(
        self, path: str, body: Mapping[str, Any] | None = None, timeout_s: float = _CALL_TIMEOUT_S
    ) -> Any:
        """The JSON from a GET, or from a POST if there is a body. Raises urllib's HTTPError."""
        key = self._env.get("VIGIL_ADMIN_KEY")
        return json.loads(_call(self.admin_url + path, body, key, timeout_s) or "null")

    def max_len(self) -> int:
        """The most tokens of one request: the context, or a decode replica's KV cache."""
        model = json.loads(_call(f"{self.url}/v1/models", key=self.api_key))["data"][0]
        cache = self._cache_config()
        decodes = {n.partition(".")[0] for n, a in self.actors().items() if a["role"] == "decode"}
        capacity = int(cache["block_size"]) * int(cache["num_gpu_blocks"]) // len(decodes)
        return min(int(model["max_model_len"]), capacity)

    def block_size(self) -> int:
        return int(self._cache_config()["block_size"])

    def actors(self, *, with_standbys: bool = False) -> dict[str, dict[str, Any]]:
        listed = self.admin("/admin/actors")["actors"]
        return {e["name"]: e for e in listed if with_standbys or not e["name"].endswith(STANDBY)}

    def auxiliaries(self) -> dict[str, dict[str, Any]]:
        """The auxiliary processes on the supervisor's host, whose process ids are valid here."""
        listed = self.admin("/admin/actors")
        host = next(actor["host"] for actor in listed["actors"] if actor["name"] == "api-0")
        return {each["name"]: each for each in listed["auxiliaries"] if each["host"] == host}

    def wait_ready(self, timeout_s: float | None = None) -> None:
        """Returns once /ready is 200 and every actor is ready. Raises ServerError otherwise."""
        timeout_s = self._ready_timeout_s if timeout_s is None else timeout_s
        deadline = time.monotonic() + timeout_s
        while obstacle := self._obstacle():
            if self.process.poll() is not None:
                raise self.error(f"the server exited with status {self.process.returncode}")
            if time.monotonic() > deadline:
                raise self.error(f"the server was not ready within {timeout_s:g} s: {obstacle}")
            time.sleep(_POLL_S)

    def error(self, what: object) -> ServerError:
        tail = self.log().splitlines()[-_LOG_TAIL_LINES:]
        return ServerError("\n".join([f"{what}. Its log ends:", *tail]))

    def _cache_config(self) -> dict[str, str]:
        metrics = _call(f"{self.url}/metrics", key=self.api_key).decode()
        families = {each.name: each for each in text_string_to_metric_families(metrics)}
        return families["vllm:cache_config_info"].samples[0].labels

    def _obstacle(self) -> str | None:
        try:
            actors = self.actors(with_standbys=True)
            states = {name: actor["state"] for name, actor in actors.items()}
            if late := [f"{k} is {v}" for k, v in states.items() if v not in ("ready", "standby")]:
                return ", ".join(late)
            # The supervisor holds this socket, so with no API the call waits unanswered.
            degraded = json.loads(_call(f"{self.url}/ready", timeout_s=1)).get("degraded")
        except OSError as error:
            return str(error)
        # The API hears of a ready actor later than the supervisor does.
        return f"the API still lacks {', '.join(degraded)}" if degraded else None


def _call(
    url: str,
    body: Mapping[str, Any] | None = None,
    key: str | None = None,
    timeout_s: float = _CALL_TIMEOUT_S,
) -> bytes:
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    if key:
        request.add_header("Authorization", f"Bearer {key}")
    with _DIRECT.open(request, timeout=timeout_s) as response:
        return bytes(response.read())


def _reserve_port() -> socket.socket:
    """While it is open, Linux picks its port for nobody else, but the server may listen there."""
    reserved = socket.socket()
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind(("127.0.0.1", 0))
    return reserved


def _url(host: str, port: str) -> str:
    host = host.strip("\"'[]")
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
