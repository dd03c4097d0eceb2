"""The interface through which the supervisor launches, observes and kills one host's processes."""

import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import msgspec

from supervisor.health.watchdog import Usage
from supervisor.ipc.messages import AuxiliaryStatus
from supervisor.runtime.progress import Vitals
from supervisor.tree.spec import ActorSpec

# Takes the name of the host, and the status.
AuxiliaryReport = Callable[[str, AuxiliaryStatus], None]


class LaunchError(Exception):
    pass


class HostLost(LaunchError):
    """The host became unreachable during the launch, which is not the actor's fault."""


@dataclass(frozen=True)
class Ending:
    detail: str
    stack: str
    # The actor said that it can never start, so trying again is pointless.
    refused: bool = False
    # The host is unreachable. If the process still runs, its agent is about to kill it.
    lost: bool = False
    # Somebody sent it the signal that ended it.
    external: bool = False


class Process(Protocol):
    pid: int
    host: str
    # The spec's arguments, adapted to the process's host.
    args: msgspec.Struct | None
    control: socket.socket

    def vitals(self) -> Vitals: ...

    def usage(self) -> Usage: ...

    async def stacks(self, *, wake: bool) -> str:
        """Every thread's Python stack, within 0.5 s. A stopped process answers only if woken."""

    def kill(self) -> None: ...

    async def wait(self) -> Ending:
        """Returns once the process is reaped. Cancelling it changes nothing."""


class HostAgent(Protocol):
    name: str

    def report_auxiliaries(self, report: AuxiliaryReport) -> None:
        """Reports the status of the agent's own auxiliary processes, now and at every change."""

    def prepare(self, spec: ActorSpec) -> None:
        """Begins whatever makes a later `launch` fast."""

    def forget(self, spec: ActorSpec) -> None:
        """Undoes `prepare`."""

    async def reachable(self, spec: ActorSpec) -> None:
        """Waits, for as long as it takes, until one of the spec's hosts can launch it."""

    async def launch(self, spec: ActorSpec) -> Process:
        """Raises LaunchError. No wait in it is longer than the spec's `load_timeout_s`."""

    async def close(self) -> None:
        """Ends the agent's own auxiliary processes."""
