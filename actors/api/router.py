"""Which replicas can serve now, and which of them gets a piece of work."""

import asyncio
from collections.abc import Mapping

from actors.api.errors import Fault
from actors.api.flight import Flight, Replica
from actors.messages import Failed
from supervisor.clock import AwakeClock
from supervisor.control import Down

STAGE_WAIT_S = 5.0


class Router:
    def __init__(self, replicas: Mapping[str, int], clock: AwakeClock) -> None:
        self._expected = replicas
        self._clock = clock
        self._ready: dict[str, list[Replica]] = {role: [] for role in replicas}
        self._has_started: set[str] = set()
        self._last_down: dict[str, Down] = {}
        self._changed = asyncio.Event()

    def replicas(self) -> list[Replica]:
        return [replica for stage in self._ready.values() for replica in stage]

    def add(self, replica: Replica) -> None:
        self._ready[replica.role].append(replica)
        self._has_started.add(replica.role)
        self._changed.set()

    def remove(self, down: Down) -> Replica | None:
        self._has_started.add(down.role)  # only an actor that was ready has a Down
        self._last_down[down.role] = down
        stage = self._ready[down.role]
        replica = next((each for each in stage if each.who == down.who), None)
        if replica is not None:
            stage.remove(replica)
        return replica

    def can_serve(self) -> bool:
        return bool(self._ready["decode"]) and self._has_started >= self._expected.keys()

    def degraded(self) -> list[str]:
        return [role for role, count in self._expected.items() if len(self._ready[role]) < count]

    def least_loaded(self, role: str) -> Replica | None:
        return min(self._ready.get(role, ()), key=lambda each: len(each.flights), default=None)

    async def pick(self, role: str, flight: Flight) -> Replica:
        """Waits a little for a stage that is restarting."""
        if (replica := self.least_loaded(role)) is not None:
            return replica
        try:
            with flight.waiting_here(f"a {role} replica to start"):
                async with self._clock.timeout(STAGE_WAIT_S):
                    while (replica := self.least_loaded(role)) is None:
                        self._changed.clear()
                        await self._changed.wait()
                    return replica
        except TimeoutError:
            down = self._last_down.get(role)
            why = Failed.by(down, flight.id).message if down else "the model is still loading"
            message = f"no {role} replica was ready within {STAGE_WAIT_S:g} s; {why}"
            raise Fault(Failed(flight.id, "stage_unavailable", message)) from None
