"""Carries out a reload that has been checked: in place, or by a new generation."""

import asyncio
from collections.abc import Callable, Collection, Mapping, Sequence

from actors.planning.reload_plan import Drain, Start, Step, Stop, Switch
from actors.topology import API
from supervisor.commands.reloading.generation import Generation
from supervisor.commands.reloading.generations import Generations
from supervisor.commands.reloading.port import PortHandOver
from supervisor.commands.reloading.release import Release
from supervisor.tree.reconfigure import Conflict, Outcome

_POLL_S = 0.02
_WHY = "a reload replaced it"


class Failed(Exception):
    """The reload could not be completed. The message says what serves now."""


class Upgrade:
    """Every method raises Failed, or Conflict if the server begins to shut down."""

    def __init__(self, generations: Generations, force: bool, say: Callable[[str], None]) -> None:
        self._generations = generations
        self._old = generations.current
        self._stopped_before = self._old.stopped() - {API}
        self._force = force
        self._say = say
        self._port = PortHandOver(None)
        self._old_api_gone: Outcome | None = None

    async def replace_api(self, release: Release) -> None:
        """Gives the running workers an API with the new settings."""
        tree, before = self._old, self._old.release
        self._say("starting an API with the new settings")
        old_api = tree.api
        tree.configure(release)
        tree.hold_api_back()
        try:
            outcome = tree.changes.restart(API, self._force)
            await self._until(lambda: outcome.done() or tree.api not in (None, old_api))
            if tree.api in (None, old_api):
                raise Failed(outcome.result() or "the new API died as it became ready")
            self._port = PortHandOver(old_api)
            await self._port.release()
        except (Failed, Conflict):
            tree.configure(before)
            raise
        finally:
            tree.let_api_accept()
        self._generations.tasks.vital(self._port.follow(tree.api, tree.census()))
        self._say("new requests go to the new API, and the old one finishes its own")
        await self._until(outcome.done)

    async def scale(self, counts: Mapping[str, int]) -> None:
        """Shrinks stages first, to make room for those that grow."""
        changes = self._old.changes
        for stage in sorted(counts, key=lambda stage: counts[stage] - changes.counts[stage]):
            if counts[stage] != changes.counts[stage]:
                self._say(f"scaling {stage} to {counts[stage]}")
                await self._succeed(changes.scale(stage, counts[stage], self._force))

    async def replace_all(
        self, new: Generation, steps: Sequence[Step], pipeline: Collection[str]
    ) -> None:
        """Follows `steps`. Until `new` has its `pipeline`, a failure restores the old release."""
        generations, old = self._generations, self._old
        stopped: list[str] = []
        started: set[str] = set()
        late: list[str] = []
        new.hold(new.workers())
        new.hold_api_back()
        generations.launch(new)
        try:
            await self._start(new, ())
            for step in steps:
                match step:
                    case Start(replicas) if generations.current is new and {*pipeline} <= started:
                        late += await self._start_beside(new, replicas)
                    case Start(replicas):
                        await self._start(new, replicas)
                        started.update(replicas)
                    case Stop(replica):
                        self._say(f"stopping {replica} of generation {old.number}, to make room")
                        await self._await_stand_in(replica)
                        stopped.append(replica)
                        await self._stop_old([replica])
                    case Switch():
                        await self._switch(new)
                    case Drain():
                        await self._drain()
        except Failed as failure:
            raise Failed(f"{failure}; {await self._roll_back(new, stopped)}") from None
        await self._end_old(new)
        if late:
            raise Failed(f"generation {new.number} serves, but {'; '.join(late)}")

    async def _start(self, new: Generation, replicas: Collection[str]) -> None:
        """Waits until every replica that is not held serves. The first failed start is final."""
        if replicas:
            self._say(f"starting {', '.join(replicas)} of generation {new.number}")
        for replica in replicas:
            new.policy.release(new.registry.members[replica][0])
        await self._until(lambda: new.is_whole or new.why_not_starting())
        if why := new.why_not_starting():
            raise Failed(f"generation {new.number} did not start: {why}")

    async def _start_beside(self, new: Generation, replicas: Collection[str]) -> list[str]:
        """Adds replicas to a generation that serves. Returns why any of them has failed."""
        self._say(f"starting {', '.join(replicas)} of generation {new.number}")
        outcomes = [new.changes.start(replica) for replica in replicas]
        await self._until(lambda: all(outcome.done() for outcome in outcomes))
        return [failure for outcome in outcomes if (failure := outcome.result())]

    async def _switch(self, new: Generation) -> None:
        old, self._port = self._old, PortHandOver(self._old.api)
        await self._port.release()
        self._generations.make_current(new)
        new.let_api_accept()
        self._generations.tasks.vital(self._port.follow(new.api, new.census()))
        self._say(f"new requests go to generation {new.number}")
        self._old_api_gone = old.changes.retire(API, _WHY, self._force)

    async def _drain(self) -> None:
        old = self._old
        self._say(f"waiting for the requests of generation {old.number}")
        await self._until(lambda: self._port.is_drained or old.has_ended)
        await self._stop_old(old.workers())

    async def _await_stand_in(self, replica: str) -> None:
        """The plan counts on the other replicas of the stage, but one of those may be down."""
        old = self._old
        if self._generations.current is not old:
            await self._until(lambda: old.can_spare(replica) or self._port.is_drained)
            return
        await self._until(lambda: old.can_spare(replica) or not old.may_serve(but=replica))
        if not (old.can_spare(replica) or self._force):
            raise Failed(f"{replica} cannot make room, since the others of its stage have failed")

    async def _stop_old(self, replicas: Collection[str]) -> None:
        if not (old := self._old).has_ended:
            outcomes = [old.changes.retire(replica, _WHY, self._force) for replica in replicas]
            await self._until(lambda: all(each.done() for each in outcomes) or old.has_ended)

    async def _end_old(self, new: Generation) -> None:
        old, gone = self._old, self._old_api_gone
        await self._until(lambda: gone is None or gone.done() or old.has_ended)
        await self._generations.end(old)
        new.forget_predecessor()

    async def _roll_back(self, new: Generation, stopped: Collection[str]) -> str:
        generations, old = self._generations, self._old
        if generations.current is old:
            await generations.end(new)
            failures = await self._start_beside(old, stopped) if stopped else []
            return "; ".join([f"generation {old.number} goes on", *failures])
        # The old workers have gone to make room, so their release starts as one more generation.
        scaling = old.scaling.again(old.release.conf, old.changes.counts)
        restored = generations.successor(old.release, scaling)
        restored.hold(self._stopped_before)
        generations.make_current(restored)
        await generations.end(new)
        await self._end_old(new)
        restored.forget_predecessor()
        generations.launch(restored)
        self._say(f"starting the previous conf and model again, as generation {restored.number}")
        await self._until(lambda: restored.is_whole or restored.why_not_starting())
        if why := restored.why_not_starting():
            return f"the previous model does not start either: {why}"
        return f"the previous conf and model serve again, as generation {restored.number}"

    async def _succeed(self, outcome: Outcome) -> None:
        await self._until(outcome.done)
        if (failure := outcome.result()) is not None:
            raise Failed(failure)

    async def _until(self, condition: Callable[[], object]) -> None:
        """Polls, since the condition may depend on two trees, either of which may end."""
        while not self._generations.is_stopping:
            if condition():
                return
            await asyncio.sleep(_POLL_S)
        raise Conflict("shutting_down", "the server is shutting down")
