"""The faults that the drill injects into an actor, and what each must lead to."""

import os
import signal
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from supervisor.drill.server import Server

# An entry of GET /admin/actors.
Entry = Mapping[str, Any]

_WORKERS = ("encoder", "prefill", "decode")
_ALL = ("api", "transfer", *_WORKERS)


@dataclass(frozen=True)
class Fault:
    kind: str
    code: str
    # The detector that finds the fault. None if no detection time is promised.
    detector: Literal["exit", "heartbeat", "progress", "check"] | None
    roles: tuple[str, ...] = _ALL
    kills: bool = True

    @property
    def is_signal(self) -> bool:
        return self.kind.startswith("SIG")

    def applies(self, actor: Entry, actors: Mapping[str, Entry]) -> bool:
        if self.is_signal:  # a process id means nothing on another host
            return bool(actor["host"] == actors["api-0"]["host"])
        if actor["role"] == "transfer" and not roles_of(actors) & {"encoder", "prefill"}:
            return False  # an injected fault needs work to act on, and this actor gets none
        return actor["role"] in self.roles and (self.kills or leads(actor["name"]))

    def inflict(self, server: Server, actor: Entry, seed: int | None = None) -> None:
        if self.is_signal:
            os.kill(actor["pid"], signal.Signals[self.kind])
        else:
            server.admin(f"/admin/actors/{actor['name']}/fault", {"kind": self.kind, "seed": seed})

    def code_at(self, actor: Entry) -> str:
        """The error that a client gets. A dead API can only close its connections."""
        return "connection_error" if self.kills and actor["role"] == "api" else self.code


FAULTS = (
    Fault("SIGKILL", "actor_crashed", "exit"),
    Fault("crash", "actor_crashed", "exit"),
    Fault("SIGSTOP", "actor_hung", "heartbeat"),
    Fault("hang", "actor_hung", "progress"),
    Fault("spin", "actor_hung", "progress"),
    Fault("drop", "request_lost", "progress", kills=False),
    Fault("corrupt", "transfer_failed", None, ("transfer",), kills=False),
    Fault("nan", "device_error", None, _WORKERS, kills=False),
    Fault("oom", "device_error", None, _WORKERS, kills=False),
)
# These make a worker's numbers wrong, and only its integrity checks find them.
CORRUPTIONS = (
    Fault("flip_weight", "device_error", "check", _WORKERS),
    Fault("flip_kv", "device_error", "check", ("prefill", "decode")),
    Fault("miscompute", "device_error", "check", _WORKERS),
)


def replica_of(name: str) -> str:
    return name.partition(".")[0]


def falls_with(name: str, actors: Mapping[str, Entry]) -> list[str]:
    """The actors that a verdict on `name` restarts: its replica, and a keeper's workers' too."""
    struck, replicas = actors[name], {replica_of(name)}
    if struck["role"] == "keeper":
        place = struck["host"], struck["devices"]
        replicas |= {replica_of(k) for k, v in actors.items() if (v["host"], v["devices"]) == place}
    return [each for each in actors if replica_of(each) in replicas]


def leads(name: str) -> bool:
    """Whether the actor is a leader, which is sent requests, and not a follower rank."""
    return name.partition(".")[2] in ("", "rank-0")


def roles_of(actors: Mapping[str, Entry]) -> set[str]:
    return {actor["role"] for actor in actors.values()}
