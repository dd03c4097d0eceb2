"""The trials that the drill and the chaos soak run beside clients that retry."""

import asyncio
import os
import signal
import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

from supervisor.drill.client import LoadError
from supervisor.drill.faults import FAULTS, Entry, leads, replica_of
from supervisor.drill.sustained import flood as floods
from supervisor.drill.traffic import Traffic
from supervisor.process.linux import raise_file_limit

# Two more than the default supervisor.max_restarts, so that the back-off begins and grows.
KILLS = 7
FOUND_S = 3.0
_SIGKILL = FAULTS[0]
_LARGE_BODIES, _IDLE_UPLOADS, _HOLD_S = 40, 1024, 5.0
_ECHOED_TOKENS = 200


@dataclass(frozen=True)
class Trial:
    title: str
    problems: list[str] = field(default_factory=list)
    # The errors that clients may have had, and how often each actor must have been restarted.
    codes: Collection[str] = ()
    deaths: Mapping[str, int] = field(default_factory=dict)


async def kill_repeatedly(traffic: Traffic, max_len: int) -> Trial:
    """Kills one decode replica each time it is back at work. No request may be blamed for that."""
    actors = await traffic.actors()
    local = (name for name, each in actors.items() if _SIGKILL.applies(each, actors))
    name = next((each for each in local if each.startswith("decode") and leads(each)), None)
    if name is None:
        return Trial("no repeated kills, since no decode replica is on this host")
    killed: set[int] = set()

    def kill_at_work() -> bool:
        actor = traffic.server.actors()[name]
        if due := actor["state"] == "ready" and actor["pid"] not in killed and actor["in_flight"]:
            killed.add(actor["pid"])
            _SIGKILL.inflict(traffic.server, actor)
        return bool(due)

    for _ in range(KILLS):
        await traffic.until(f"{name} to be at work again", kill_at_work)
    await traffic.until(
        f"a successor of {name}",
        lambda: traffic.server.actors()[name]["pid"] not in (None, *killed),
    )
    deaths = {each: KILLS for each in actors if replica_of(each) == replica_of(name)}
    return Trial(f"{KILLS} kills of {name}", [], ("actor_crashed", "stage_unavailable"), deaths)


async def freeze_auxiliaries(traffic: Traffic, max_len: int) -> Trial:
    """Stops the auxiliaries one by one. Each must be detected in FOUND_S, named and replaced."""
    # Grammar workers start when they are first needed.
    choice = {"structured_outputs": {"choice": ["yes", f"no {time.time()}"]}, "ignore_eos": False}
    await traffic.ask(replace(traffic.question(8, 8), options=choice)).end()
    names = list(await asyncio.to_thread(traffic.server.auxiliaries))
    if not names:
        raise LoadError("the server lists no auxiliary process")
    found_s = {name: await _freeze(traffic, name) for name in names}
    events = (await traffic.admin("/admin/events"))["events"]
    named = {event["actor"] for event in events if event["event"] == "auxiliary_lost"}
    problems = [f"no event names {name}" for name in names if name not in named]
    problems += (
        f"finding {name} took {seconds:.2f} s, against {FOUND_S:g}"
        for name, seconds in found_s.items()
        if seconds > FOUND_S
    )
    title = f"{len(names)} auxiliary processes frozen, each found in {max(found_s.values()):.1f} s"
    uses_store = any("store" in name for name in names)
    return Trial(title, problems, ("transfer_failed",) if uses_store else ())


async def flood(traffic: Traffic, max_len: int) -> Trial:
    """Floods the API in four ways. It must refuse what it cannot hold, and harm nobody else."""
    server, echoed = traffic.server, min(_ECHOED_TOKENS, max_len // 2)
    raise_file_limit()
    idle = asyncio.create_task(floods.unfinished_uploads(server, _IDLE_UPLOADS, 1, _HOLD_S))
    large = await floods.unfinished_uploads(server, _LARGE_BODIES, floods.BODY_BYTES, _HOLD_S)
    # Each flood's results and allowed ends. 413 comes if the budget is too small for one body.
    results: dict[str, tuple[floods.Ends, set[int | str]]] = {
        "idle uploads": (await idle, {"held", 413}),
        "large uploads": (large, {"held", 413, 429}),
        "compressed bodies": (
            await floods.compressed_bodies(server, _LARGE_BODIES),
            {400, 413, 429},
        ),
        "wide answers": (await floods.wide_answers(server, 1, echoed), {200}),
    }
    problems = [
        f"the {what} ended as {floods.describe(ends)}"
        for what, (ends, allowed) in results.items()
        if not ends.keys() <= allowed
    ]
    total = sum(ends.total() for ends, _ in results.values())
    refused = sum(ends[429] for ends, _ in results.values())
    return Trial(f"a flood of {total:,} requests, of which {refused} got 429", problems)


async def _freeze(traffic: Traffic, name: str) -> float:
    """Freezes an auxiliary and waits for its successor. Returns the seconds until detection."""

    def entry_if(condition: Callable[[Entry], object]) -> Callable[[], Entry | None]:
        def look() -> Entry | None:
            entry = traffic.server.auxiliaries().get(name)
            return entry if entry and condition(entry) else None

        return look

    ready = entry_if(lambda entry: entry["state"] == "ready")
    pid = (await traffic.until(f"{name} to be ready", ready))["pid"]
    os.kill(pid, signal.SIGSTOP)
    frozen_at = time.monotonic()
    await traffic.until(f"a verdict on {name}", entry_if(lambda entry: entry["pid"] != pid))
    found_s = time.monotonic() - frozen_at
    await traffic.until(f"{name} to be replaced", ready)
    return found_s


SUSTAINED: dict[str, Callable[[Traffic, int], Awaitable[Trial]]] = {
    "flood": flood,
    "auxiliaries": freeze_auxiliaries,
    "repeated": kill_repeatedly,
}
