"""Corrupts one worker under load, and checks the verdict, the errors and the report of answers."""

import asyncio
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.error import HTTPError

from supervisor.drill.faults import Fault, replica_of
from supervisor.drill.server import Server
from supervisor.drill.traffic import Call, Traffic

# An entry of GET /admin/events.
Event = Mapping[str, Any]


@dataclass(frozen=True)
class Detection:
    # From the injection to the verdict, and from that until the tree is whole.
    found_s: float
    ready_s: float
    problems: list[str]


def corrupt_verdicts(server: Server, since: float = 0.0) -> list[Event]:
    return [
        each
        for each in server.admin("/admin/events")["events"]
        if (each["event"], each["reason"]) == ("verdict", "corrupt") and each["time"] > since
    ]


async def corrupt(traffic: Traffic, name: str, fault: Fault, seed: int | None = None) -> Detection:
    """Raises LoadError if no verdict comes, or if the tree does not recover."""
    server, before, first_call = traffic.server, await traffic.actors(), len(traffic.ended)
    injected_at = time.time()
    await asyncio.to_thread(fault.inflict, server, before[name], seed)
    what = f"a verdict after {fault.kind} of {name}"
    verdict, *_ = await traffic.until(what, lambda: corrupt_verdicts(server, injected_at))
    await traffic.until(f"{name} to be ready again", lambda: _has_healed(server))
    ready_at = time.time()

    problems = [
        f"the verdict was on {each['actor']}: {each['detail']}"
        for each in await asyncio.to_thread(corrupt_verdicts, server, injected_at)
        if replica_of(each["actor"]) != replica_of(name)
    ]
    # Where steps do not repeat exactly, the verdict is on the whole replica.
    if verdict["actor"] != name and not verdict["detail"].startswith(f"{replica_of(name)}: "):
        problems.append(f"the verdict named {verdict['actor']}")
    problems += (
        f"{call.id} got {error}: {call.outcome.error_message}"
        for call in traffic.ended[first_call:]
        if (error := call.outcome.error) not in (None, fault.code, "stage_unavailable")
    )
    return Detection(verdict["time"] - injected_at, ready_at - verdict["time"], problems)


def note_reported(calls: Iterable[Call], verdicts: Iterable[Event]) -> None:
    """Regrades each wrong answer that a verdict has listed, since that one was not silent."""
    listed = {name for verdict in verdicts for name in verdict["suspects"]}
    for call in calls:
        if call.grade == "wrong" and call.id in listed:
            call.grade = "reported"


def _has_healed(server: Server) -> bool:
    """Puts a card back into service, which its second verdict has taken out."""
    states = {name: actor["state"] for name, actor in server.actors().items()}
    for name in (name for name, state in states.items() if state == "failed"):
        with suppress(HTTPError):  # another change is under way, or its keeper must start first
            server.admin(f"/admin/actors/{name}/start", {})
    return all(state in ("ready", "standby") for state in states.values())
