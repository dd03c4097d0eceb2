"""What follows a verdict besides the restart: saving the evidence, and checking the card."""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

import msgspec

from supervisor.health.integrity import IntegrityRecords
from supervisor.telemetry.background import in_background
from supervisor.telemetry.events import Event, Events
from supervisor.telemetry.incidents import Incidents
from supervisor.tree.incarnation import Incarnation
from supervisor.tree.replica_set import ReplicaSet
from supervisor.tree.tasks import Tasks

# So many memory faults, or `corrupt` verdicts, take a card out of service.
_MOST_FAULTS = 2
# How long the dispatchers get to report which requests the death cost.
_COST_S = 0.3
_FINISH_S = 5.0
_EVENTS_BEFORE = 100


class Devices:
    """Diagnoses an actor's device. This base class knows nothing, which suits a CPU."""

    def is_memory_fault(self, cause: str) -> bool:
        return False

    def health(self, host: str, device: str) -> str:
        """The card's physical id and its driver's verdict. It blocks, for a bounded time."""
        return device

    def log_tail(self, host: str, device: str, pid: int) -> str:
        """The end of what the driver logged for that process. It blocks."""
        return ""


class PostMortem:
    def __init__(
        self,
        events: Events,
        tasks: Tasks,
        devices: Devices,
        incidents: Incidents | None,
    ) -> None:
        self._events = events
        self._tasks = tasks
        self._devices = devices
        self._incidents = incidents
        self._memory_faults = Counter[tuple[str, str]]()
        self._pending: set[asyncio.Task[None]] = set()
        self._disk = asyncio.Lock()
        # True from a failed write until the next good one, so that a full disk is reported once.
        self._losing = False

    def condemned(self, incarnation: Incarnation, others: list[Incarnation]) -> None:
        fallen = [incarnation, *(each for each in others if each.fell_with is incarnation)]

        async def stacks() -> list[str]:
            await asyncio.gather(asyncio.sleep(_COST_S), *(each.examined.wait() for each in fallen))
            return [each.verdict.result().stack for each in fallen]

        self._keep(incarnation.verdict.result(), fallen, stacks)

    def reported(self, event: Event, replica_set: ReplicaSet, incarnation: Incarnation) -> None:
        """Saves the evidence of a hang that is reported but not restarted."""
        peers = replica_set.peers_of(incarnation).values()
        others = (each for each in peers if each is not incarnation)
        incarnations = [incarnation, *others]

        async def take_stacks() -> None:
            taken = await asyncio.gather(*map(_stacks_of_the_living, incarnations))
            self._events.add_stack(event, taken[0])
            self._keep(event, incarnations, lambda: asyncio.sleep(0, taken))

        self._tasks.temporary("the stacks of a hang", take_stacks())

    async def unfit(self, incarnation: Incarnation, integrity: IntegrityRecords) -> str | None:
        """Why the incarnation's replica should not be started again, if its card is to blame."""
        down, devices = incarnation.down, incarnation.spec.devices
        if down is None or not devices:
            return None
        card = incarnation.host, devices[0]
        if down.origin.reason == "corrupt":
            count, faults = integrity.card_verdicts[card], "corrupt verdicts"
        elif down.reason == "crashed" and self._devices.is_memory_fault(down.detail):
            self._memory_faults[card] += 1
            count, faults = self._memory_faults[card], "memory faults"
        else:
            return None
        if count < _MOST_FAULTS:
            return None
        try:
            health = await in_background("health", partial(self._devices.health, *card))
        except Exception as error:
            health = f"{devices[0]}, whose health could not be read: {error!r}"
        return f"is on a card that has had {count} {faults}: {health}"

    async def finish(self) -> None:
        """Waits for pending incidents, since the verdict that ends the tree matters most."""
        if self._pending:
            await asyncio.wait(self._pending, timeout=_FINISH_S)

    def _keep(
        self,
        event: Event,
        incarnations: list[Incarnation],
        stacks: Callable[[], Coroutine[Any, Any, list[str]]],
    ) -> None:
        if (incidents := self._incidents) is None:
            return
        if len(self._pending) >= max(incidents.most, 16):
            self._lose(event, "too many wait to be written")
            return

        async def write() -> None:
            files = self._files(event, incarnations, await stacks())
            drivers = {
                incarnation.who.name: (
                    incarnation.host,
                    incarnation.spec.devices[0],
                    incarnation.process.pid,
                )
                for incarnation in incarnations
                if incarnation.process is not None and incarnation.spec.devices
            }

            def on_thread() -> str:
                tails = {name: self._devices.log_tail(*where) for name, where in drivers.items()}
                logs = {f"device-{name}.log": tail for name, tail in tails.items() if tail}
                return str(incidents.write(event.time, event.actor, files | logs))

            try:
                async with self._disk:
                    folder = await in_background("incident", on_thread)
            except OSError as error:
                self._lose(event, f"not written: {error}")
            else:
                self._losing = False
                self._events.record("incident", event.actor, folder)

        self._pending.add(task := self._tasks.temporary("an incident", write()))
        task.add_done_callback(self._pending.discard)

    def _lose(self, event: Event, why: str) -> None:
        if not self._losing:
            self._losing = True
            detail = f"{why}; further losses are not reported until an incident is written"
            self._events.record("incident_lost", event.actor, detail)

    def _files(
        self, event: Event, incarnations: list[Incarnation], stacks: list[str]
    ) -> dict[str, str]:
        names = {id: name for incarnation in incarnations for id, name in incarnation.cost.items()}
        batch = [
            {"actor": incarnation.who.name, "request": names.get(work["id"]), **work}
            for incarnation in incarnations
            for work in incarnation.batch
        ]
        earlier = [each for each in self._events.latest if each.time <= event.time]
        return {
            "verdict.json": _json(_brief(event) | {"actors": list(map(_state, incarnations))}),
            "stacks.txt": "\n".join(
                f"=== {incarnation.who.name}\n{stack.rstrip() or 'It left no stack.'}\n"
                for incarnation, stack in zip(incarnations, stacks, strict=True)
            ),
            "batch.json": _json(batch),
            "events.json": _json(list(map(_brief, earlier[-_EVENTS_BEFORE:]))),
        }


async def _stacks_of_the_living(incarnation: Incarnation) -> str:
    return (
        await incarnation.process.stacks(wake=False)
        if incarnation.process and incarnation.running
        else ""
    )


def _state(incarnation: Incarnation) -> dict[str, object]:
    slots = incarnation.process.vitals().slots if incarnation.process is not None else ()
    return {
        "name": incarnation.who.name,
        "host": incarnation.host,
        "devices": incarnation.spec.devices,
        "pid": incarnation.process.pid if incarnation.process is not None else None,
        "counters": incarnation.load.counters,
        "threads_at_work": [slot for slot in slots if slot.allowance_s is not None],
    }


def _brief(event: Event) -> dict[str, object]:
    return {key: value for key, value in msgspec.structs.asdict(event).items() if key != "stack"}


def _json(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value)).decode() + "\n"
