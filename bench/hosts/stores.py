"""Runs a real Valkey or openYuanrong data system, for benchmarks and tests."""

import importlib.util
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Self

import msgspec

from bench.hosts.namespaces import Host
from conf.schema import TransferConf
from supervisor.process.linux import die_with_parent

BACKENDS = ("valkey", "datasystem")
_START_S = 120


class Store:
    """`with Store("valkey", host) as store:` gives a ready store, for `Server(*store.keys)`.

    With no host, it listens on the loopback address of the calling thread's namespace. A Valkey has
    a password. With `tls`, a certificate and its key, it demands the same of its clients.
    """

    process: subprocess.Popen[bytes]

    def __init__(
        self,
        backend: str,
        host: Host | None = None,
        memory_mb: int = 512,
        tls: tuple[str, str] | None = None,
    ) -> None:
        self.backend = backend
        self._host = host
        self._memory_mb = memory_mb
        self.ip = host.address if host else "127.0.0.1"
        family = socket.AF_INET6 if ":" in self.ip else socket.AF_INET
        listen = partial(socket.create_server, (self.ip, 0), family=family)
        with self._inside(), listen() as own, listen() as metastore:
            self.port, self._metastore_port = own.getsockname()[1], metastore.getsockname()[1]
        self.address = self._endpoint(self.port)
        settings: dict[str, object] = {"backend": backend, "address": self.address}
        if backend == "valkey":
            settings["password"] = secrets.token_hex()
        if tls is not None:
            settings |= {"tls": True, "tls_ca": tls[0], "tls_cert": tls[0], "tls_key": tls[1]}
        self.conf = msgspec.convert(settings, TransferConf)
        self.keys = tuple(f"transfer.{key}={json.dumps(settings[key])}" for key in settings)

    @staticmethod
    def obstacle(backend: str) -> str | None:
        """Why this machine cannot run the store, or None if it can."""
        if backend == "datasystem":
            return None if _datasystem_folder() else "openyuanrong-datasystem is not installed"
        if importlib.util.find_spec("valkey") is None:
            return "the valkey client is not installed"
        return None if _valkey_server() else "neither valkey-server nor redis-server is on PATH"

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def start(self) -> None:
        """Starts an empty store, at the same address each time."""
        self._folder = Path(tempfile.mkdtemp(prefix="store-"))
        command, env = self._valkey() if self.backend == "valkey" else self._datasystem()
        with self._inside(), (self._folder / "log").open("wb") as log:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self._folder,
                env=os.environ | env,
                preexec_fn=partial(die_with_parent, os.getpid()),
            )
        deadline = time.monotonic() + _START_S
        while not self._is_ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                output = (self._folder / "log").read_text(errors="replace")
                self.kill()
                raise RuntimeError(f"{command[0]} did not start:\n{output[-2000:]}")
            time.sleep(0.02)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)

    def freeze(self) -> None:
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self.process.send_signal(signal.SIGCONT)

    def _valkey(self) -> tuple[list[str], dict[str, str]]:
        options = {
            "bind": self.ip,
            "port": self.port,
            "requirepass": self.conf.password,
            "save": "",
            "maxmemory": f"{self._memory_mb}mb",
            "maxmemory-policy": "noeviction",
        }
        if self.conf.tls:
            options |= {
                "port": 0,
                "tls-port": self.port,
                "tls-ca-cert-file": self.conf.tls_ca,
                "tls-cert-file": self.conf.tls_cert,
                "tls-key-file": self.conf.tls_key,
            }
        words = [word for name, value in options.items() for word in (f"--{name}", str(value))]
        return [_valkey_server() or "valkey-server", *words], {}

    def _datasystem(self) -> tuple[list[str], dict[str, str]]:
        package = _datasystem_folder()
        assert package is not None
        options = {
            "worker_address": self.address,
            "metastore_address": self._endpoint(self._metastore_port),
            "start_metastore_service": "true",
            "shared_memory_size_mb": self._memory_mb,
            # Namespaces share a file system, so shared memory would let a client bypass the
            # network.
            "ipc_through_shared_memory": "false",
            "ready_check_path": self._folder / "ready",
            "io_thread_nice": 0,
        }
        words = [f"--{name}={value}" for name, value in options.items()]
        command = [str(package / "datasystem_worker"), *words]
        # The data system keeps its database and its logs under HOME.
        return command, {"LD_LIBRARY_PATH": str(package / "lib"), "HOME": str(self._folder)}

    def _is_ready(self) -> bool:
        if self.backend == "datasystem":
            return (self._folder / "ready").exists()
        with suppress(OSError), self._inside(), socket.create_connection((self.ip, self.port), 1):
            return True
        return False

    def _endpoint(self, port: int) -> str:
        return f"[{self.ip}]:{port}" if ":" in self.ip else f"{self.ip}:{port}"

    def _inside(self) -> AbstractContextManager[None]:
        return self._host.entered() if self._host else nullcontext()


def _valkey_server() -> str | None:
    return shutil.which("valkey-server") or shutil.which("redis-server")


def _datasystem_folder() -> Path | None:
    """The data system's folder, found without an import, which would load its libraries."""
    spec = importlib.util.find_spec("yr")
    roots = spec.submodule_search_locations if spec else None
    folders = (Path(root, "datasystem") for root in roots or ())
    return next((each for each in folders if (each / "datasystem_worker").exists()), None)
