"""A Ray cluster in network namespaces. It runs only there, since Ray calls out by itself."""

import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from huggingface_hub.constants import HF_HOME

from bench.hosts.namespaces import Network
from supervisor.drill.server import Server, ServerError

_CHECKOUT = Path(__file__).parents[2]
_PORT = 6380
_START_S = 120


class RayCluster:
    """A node on each host of `network`, labelled with the host's name. The first is the head.

    `flags` adds to `ray start`, by host. The hosts named in `without` get no node.
    """

    def __init__(
        self, network: Network, flags: Mapping[str, Sequence[str]] = {}, without: Sequence[str] = ()
    ) -> None:
        self._names = [name for name in network.hosts if name not in without]
        self.network = network
        self.head = next(iter(network.hosts.values()))
        self.address = self.head.endpoint(_PORT)
        self._flags = flags
        self._nodes: dict[str, subprocess.Popen[bytes]] = {}

    @staticmethod
    def obstacle() -> str | None:
        """Why this machine cannot run a cluster, or None if it can."""
        return Network.obstacle() or (None if find_spec("ray") else "Ray is not installed")

    def __enter__(self) -> Self:
        # The path must be short, because Ray's Unix sockets lie deep inside it.
        self._folder = tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp")
        self._home = Path(self._folder.name)
        # Without this file the head asks the clouds' metadata services where it runs.
        (self._home / "ray_bootstrap_config.yaml").write_text("{}")
        self.env = {
            "HOME": str(self._home),
            "HF_HOME": HF_HOME,
            "HF_HUB_OFFLINE": "1",
            "PYTHONPATH": str(_CHECKOUT),
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_TMPDIR": str(self._home),
            "RAY_USAGE_STATS_ENABLED": "0",
        }
        try:
            for name in self._names:
                self._launch(name)
            for name in self._names:
                self._await_start(name)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for name in self._names:
            self.network[name].kill()
        self._folder.cleanup()

    def start_node(self, name: str) -> None:
        """Restarts the node of a host that was killed."""
        self._launch(name)
        self._await_start(name)

    @contextmanager
    def serve(self, *overrides: str, **options: Any) -> Iterator[Server]:
        """A `Server` on the head's host. For the block, this thread is on that host too."""
        options["env"] = self.env | options.get("env", {})
        address = f'cluster.ray_address="{self.address}"'
        with self.head.entered(), Server(address, *overrides, **options) as server:
            yield server

    def _launch(self, name: str) -> None:
        host = self.network[name]
        if host is self.head:
            role = ["--head", f"--port={_PORT}", "--include-dashboard=false"]
        else:
            role = [f"--address={self.address}"]
        command = [
            *(() if host is self.head else _another_clock()),
            *(sys.executable, "-m", "ray.scripts.scripts", "start", "--block", *role),
            *(f"--node-ip-address={host.address}", f"--labels=vigil-host={name}"),
            *("--num-cpus=0", "--object-store-memory=80000000", "--disable-usage-stats"),
            *self._flags.get(name, ()),
        ]
        env = {**os.environ, **self.env, "PYTHONUNBUFFERED": "1"}
        with (self._home / f"{name}.log").open("wb") as log:
            self._nodes[name] = host.start(command, env=env, stdout=log, stderr=log, cwd=self._home)

    def _await_start(self, name: str) -> None:
        log, deadline = self._home / f"{name}.log", time.monotonic() + _START_S
        while "Ray runtime started" not in (text := log.read_text(errors="replace")):
            if self._nodes[name].poll() is not None or time.monotonic() > deadline:
                raise ServerError(f"the Ray node {name} did not start:\n{text[-4000:]}")
            time.sleep(0.1)


def _another_clock() -> list[str]:
    """A command prefix that gives a host its own clock.

    Namespaces share a clock, which would hide code that compares two hosts' clocks.
    """
    prefix = ["unshare", "--time", "--monotonic=1000000"]
    with suppress(OSError, subprocess.CalledProcessError):  # Linux has this since 5.6
        subprocess.run([*prefix, "true"], check=True, capture_output=True)
        return prefix
    return []
