"""What follows a verdict beside the restart: the evidence, and the question of a faulty card."""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

import msgspec

from supervisor.telemetry.background import in_background
from supervisor.telemetry.events import Event, Events
from supervisor.telemetry.incidents import Incidents
from supervisor.tree.incarnation import Life
from supervisor.tree.replica_set import Shift

_MEMORY_FAULTS = 2
# For the dispatchers to say which requests the death cost.
_COST_S = 0.3
_FINISH_S = 5.0
_EVENTS_BEFORE = 100


class Devices:
    """What can be learnt of an actor's device. This one knows nothing, which suits a CPU."""

    def is_memory_fault(self, cause: str) -> bool:
        return False

    def health(self, host: str, device: str) -> str:
        """The card's physical id and its driver's verdict. It blocks, but not for ever."""
        return device

    def log_tail(self, host: str, device: str, pid: int) -> str:
        """The end of what the driver logged for that process. It blocks."""
        return ""


class Aftermath:
    def __init__(
        self,
        events: Events,
        spawn: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]],
        devices: Devices,
        incidents: Incidents | None,
    ) -> None:
        self._events = events
        self._spawn = spawn
        self._devices = devices
        self._incidents = incidents
        self._memory_faults = Counter[tuple[str, str]]()
        self._pending: set[asyncio.Task[None]] = set()
        self._disk = asyncio.Lock()

    def condemned(self, shift: Shift, life: Life) -> None:
        fallen = [life, *(each for each in shift.lives.values() if each.fell_with is life)]

        async def stacks() -> list[str]:
            await asyncio.gather(asyncio.sleep(_COST_S), *(each.examined.wait() for each in fallen))
            return [each.verdict.result().stack for each in fallen]

        self._keep(life.verdict.result(), fallen, stacks)

    async def reported(self, event: Event, shift: Shift, life: Life) -> None:
        """Of a hang that is left alone."""
        lives = [life, *(each for each in shift.lives.values() if each is not life)]
        taken = await asyncio.gather(*map(_stacks_of_the_living, lives))
        self._events.add_stack(event, taken[0])
        self._keep(event, lives, lambda: asyncio.sleep(0, taken))

    async def unfit(self, life: Life) -> str | None:
        """Why its replica should not be started again, if its card is to blame."""
        down, devices = life.down, life.spec.devices
        if down is None or down.reason != "crashed" or not devices:
            return None
        if not self._devices.is_memory_fault(down.detail):
            return None
        card = life.host, devices[0]
        self._memory_faults[card] += 1
        if (count := self._memory_faults[card]) < _MEMORY_FAULTS:
            return None
        health = await in_background("health", partial(self._devices.health, *card))
        return f"is on a card that has had {count} memory faults: {health}"

    async def finish(self) -> None:
        """The verdict that ends the tree is the one most worth keeping."""
        if self._pending:
            await asyncio.wait(self._pending, timeout=_FINISH_S)

    def _keep(
        self, event: Event, lives: list[Life], stacks: Callable[[], Coroutine[Any, Any, list[str]]]
    ) -> None:
        if (incidents := self._incidents) is None:
            return
        if len(self._pending) >= max(incidents.most, 16):
            self._events.record("incident_lost", event.actor, "too many wait to be written")
            return

        async def write() -> None:
            files = self._files(event, lives, await stacks())
            drivers = {
                life.who.name: (life.host, life.spec.devices[0], life.process.pid)
                for life in lives
                if life.process is not None and life.spec.devices
            }

            def on_thread() -> str:
                tails = {name: self._devices.log_tail(*where) for name, where in drivers.items()}
                logs = {f"device-{name}.log": tail for name, tail in tails.items() if tail}
                return str(incidents.write(event.time, event.actor, files | logs))

            try:
                async with self._disk:
                    folder = await in_background("incident", on_thread)
            except OSError as error:
                self._events.record("incident_lost", event.actor, f"not written: {error}")
            else:
                self._events.record("incident", event.actor, folder)

        self._pending.add(task := self._spawn(write()))
        task.add_done_callback(self._pending.discard)

    def _files(self, event: Event, lives: list[Life], stacks: list[str]) -> dict[str, str]:
        names = {id: name for life in lives for id, name in life.cost.items()}
        batch = [
            {"actor": life.who.name, "request": names.get(work.id), **msgspec.structs.asdict(work)}
            for life in lives
            for work in life.batch
        ]
        earlier = [each for each in self._events.latest if each.time <= event.time]
        return {
            "verdict.json": _json(_brief(event) | {"actors": list(map(_state, lives))}),
            "stacks.txt": "\n".join(
                f"=== {life.who.name}\n{stack.rstrip() or 'It left no stack.'}\n"
                for life, stack in zip(lives, stacks, strict=True)
            ),
            "batch.json": _json(batch),
            "events.json": _json(list(map(_brief, earlier[-_EVENTS_BEFORE:]))),
        }


async def _stacks_of_the_living(life: Life) -> str:
    return await life.process.stacks(wake=False) if life.process and life.running else ""


def _state(life: Life) -> dict[str, object]:
    lanes = life.process.vitals().lanes if life.process is not None else ()
    return {
        "name": life.who.name,
        "host": life.host,
        "devices": life.spec.devices,
        "pid": life.process.pid if life.process is not None else None,
        "counters": life.load.counters,
        "threads_at_work": [lane for lane in lanes if lane.allowance_s is not None],
    }


def _brief(event: Event) -> dict[str, object]:
    return {key: value for key, value in msgspec.structs.asdict(event).items() if key != "stack"}


def _json(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value)).decode() + "\n"
