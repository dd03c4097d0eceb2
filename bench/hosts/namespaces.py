"""Network namespaces as hosts, joined by a switch and by nothing else: there is no route out.

They have no names. Only descriptors and processes hold them, so a killed run leaves none behind.
"""

import ctypes
import itertools
import json
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

from supervisor.process.linux import die_with_parent

_CLONE_NEWNET = 0x40000000
_OWN = "/proc/thread-self/ns/net"
_NOBODY = "02:00:00:00:ff:ff"
_KILL_S = 30
_libc = ctypes.CDLL(None, use_errno=True)


class Namespace:
    def __init__(self) -> None:
        with _returning():
            _check(_libc.unshare(_CLONE_NEWNET))
            self._fd = os.open(_OWN, os.O_RDONLY)
        self.path = f"/proc/{os.getpid()}/fd/{self._fd}"
        self._started: list[subprocess.Popen[bytes]] = []

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Moves this thread into the namespace. What it creates there stays in the namespace."""
        with _returning():
            _check(_libc.setns(self._fd, _CLONE_NEWNET))
            yield

    def start(self, command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
        """Takes Popen's options. The process ends with `kill`, or with the thread that calls."""
        with self.entered():
            process = subprocess.Popen(
                command,
                start_new_session=True,
                preexec_fn=partial(die_with_parent, os.getpid()),
                **{"stdin": subprocess.DEVNULL, **options},
            )
        self._started.append(process)
        return process

    def ip(self, *commands: str) -> str:
        with self.entered():
            script = "\n".join(commands)
            return subprocess.check_output(["ip", "-s", "-j", "-b", "-"], input=script, text=True)

    def pids(self) -> list[int]:
        """The namespace's live processes, all of which descend from this process."""
        found, own = [], os.fstat(self._fd)
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if os.path.samestat((folder / "ns/net").stat(), own):
                    found.append(int(folder.name))
        return [pid for pid in found if pid != os.getpid()]

    def kill(self) -> None:
        """Ends every process in the namespace. Its network stays up."""
        deadline = time.monotonic() + _KILL_S
        while pids := self.pids():
            if time.monotonic() > deadline:
                raise TimeoutError(f"the processes {pids} live on")
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.01)
        while self._started:
            self._started.pop().wait()

    def close(self) -> None:
        self.kill()
        os.close(self._fd)


class Host(Namespace):
    def __init__(self, name: str, number: int, *, ipv6: bool) -> None:
        super().__init__()
        self.name = name
        self.address = f"fd00:77::{number}" if ipv6 else f"10.77.0.{number}"
        self.mac = f"02:00:00:00:00:{number:02x}"

    def endpoint(self, port: int) -> str:
        return f"[{self.address}]:{port}" if ":" in self.address else f"{self.address}:{port}"

    def traffic(self) -> tuple[int, int]:
        """The bytes that the host has received and sent on its link."""
        counters = json.loads(self.ip("link show eth0"))[0]["stats64"]
        return counters["rx"]["bytes"], counters["tx"]["bytes"]


class Network:
    """`with Network("a", "b") as network:` gives `network["a"]` and `network["b"]`.

    With `ipv6`, the links have no IPv4 address.
    """

    def __init__(self, *names: str, ipv6: bool = False) -> None:
        self._names = names
        self._ipv6 = ipv6
        self.hosts: dict[str, Host] = {}

    @staticmethod
    def obstacle() -> str | None:
        """Why this machine cannot make such a network, or None if it can."""
        if shutil.which("ip") is None:
            return "network namespaces need the ip command, from iproute2"
        try:
            Namespace().close()
        except OSError as error:
            return f"network namespaces need root: {error.strerror}"
        return None

    def __getitem__(self, name: str) -> Host:
        return self.hosts[name]

    def __enter__(self) -> Self:
        self._switch = Namespace()
        try:
            self._switch.ip("link add switch up type bridge")
            for number, name in enumerate(self._names, 1):
                host = self.hosts[name] = Host(name, number, ipv6=self._ipv6)
                self._switch.ip(
                    f"link add port{number} type veth peer eth0 netns {host.path}",
                    f"link set port{number} master switch up",
                )
                subnet = "64 nodad" if self._ipv6 else "24"
                host.ip(
                    "link set lo up",
                    f"link set eth0 address {host.mac} up",
                    f"address add {host.address}/{subnet} dev eth0",
                )
            self.heal()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for namespace in (*self.hosts.values(), self._switch):
            namespace.close()

    def drop(self, source: str, target: str) -> None:
        """Loses the packets of one direction, with no error at either end."""
        self._point(self[source], self[target], _NOBODY)

    def cut(self, one: str, other: str) -> None:
        self.drop(one, other)
        self.drop(other, one)

    def heal(self) -> None:
        for source, target in itertools.permutations(self.hosts.values(), 2):
            self._point(source, target, target.mac)

    def _point(self, source: Host, target: Host, mac: str) -> None:
        source.ip(f"neighbour replace {target.address} lladdr {mac} dev eth0 nud permanent")


@contextmanager
def _returning() -> Iterator[None]:
    with open(_OWN, "rb") as home:
        try:
            yield
        finally:
            if not os.path.samestat(os.stat(_OWN), os.fstat(home.fileno())):
                _check(_libc.setns(home.fileno(), _CLONE_NEWNET))


def _check(result: int) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
