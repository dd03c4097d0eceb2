"""How the whole tree stops: its actors drain together, and then exit one by one."""

import asyncio
from collections.abc import Callable

from supervisor.ipc.messages import Drain
from supervisor.telemetry.events import Events
from supervisor.tree import incarnation_runner
from supervisor.tree.incarnation import Incarnation
from supervisor.tree.registry import Registry


async def drain(registry: Registry) -> None:
    """Returns when every actor that serves has drained or died. The caller bounds the wait."""
    for incarnation in registry.serving():
        incarnation.tell(Drain())
    while busy := [each for each in registry.serving() if not each.drained.is_set()]:
        await busy[0].drained.wait()


async def stop_in_order(
    registry: Registry, events: Events, condemn: Callable[[Incarnation], None]
) -> None:
    """Stops the actors in the reverse order of their specs, as in OTP."""
    order = [each for each in registry.everyone() if each.is_standby]
    order += [each for name in reversed(registry.specs) for each in registry.incarnations_of(name)]
    for incarnation in order:
        condemn(incarnation)
        if (process := incarnation.process) is not None and not incarnation.gone:
            try:
                await asyncio.wait_for(process.wait(), 2 * incarnation_runner.EXIT_S)
            except TimeoutError:
                events.record("unkillable", incarnation.who.name, f"pid {process.pid} lives on")
